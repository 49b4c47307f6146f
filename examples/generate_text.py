"""Stream text from a language model. Only the line that loads it differs from a program for `transformers`.

pip install '.[transformers]'
python examples/generate_text.py "Why is the sky blue?" [MODEL]
"""

import sys

from transformers import AutoTokenizer, TextStreamer

import tilewright as tw


def main(prompt="Why is the sky blue?", name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    model, tokenizer = tw.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    model.generate(**inputs, max_new_tokens=128, streamer=TextStreamer(tokenizer, skip_prompt=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
