"""The converters, by family."""

from tilewright.frontends.converter import import_families

import_families(__name__)
