import pytest
import torch

from tests.integrations.test_pretrained import save_small_language_model


@pytest.mark.full
def test_it_continues_the_chat_template_as_transformers_does(command):
    [[_, _, _, *wanted]] = save_small_language_model("m").generate(torch.tensor([[7, 30, 4]]), max_new_tokens=6)
    done = command("generate m '30 4' --tokens 6")
    assert done.out.split() == [str(int(x) or "a") for x in wanted]
    assert done.err.endswith("tokens a second\n")
