"""The TFLite importer. Start reading at `model.py`; importing it needs the `tflite` package."""
