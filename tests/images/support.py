"""A tiny random SmolVLM, with transformers' own processor and model as the oracle."""

import base64
import io

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

from tests.exporter import tiny
from tests.support import PTE

TILE, TILE_TOKENS = 32, 4
MARKERS = ["<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>"]
MARKERS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
# Like SmolVLM's first template, it reads only lists of parts.
TEMPLATE = (
    "<|im_start|>{% for turn in messages %}{{ turn.role }}:{{ '' if turn.content[0].type == 'image' else ' ' }}"
    "{% for part in turn.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
IMAGE_PROCESSORS = {"idefics3": Idefics3ImageProcessorPil, "smolvlm": SmolVLMImageProcessorPil}


def make_processor(model_type="idefics3", **settings):
    """SmolVLM2's own wants torchvision, for videos. It writes the same markers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(PTE)
    tokenizer.add_special_tokens({"additional_special_tokens": MARKERS})
    defaults = {
        "size": {"longest_edge": 3 * TILE},
        "max_image_size": {"longest_edge": TILE},
        "image_mean": [0.5, 0.4, 0.3],
        "image_std": [0.2, 0.3, 0.4],
    }
    images = IMAGE_PROCESSORS[model_type](**defaults | settings)
    return transformers.Idefics3Processor(images, tokenizer, image_seq_len=TILE_TOKENS, chat_template=TEMPLATE)


def make_checkpoint(folder, model_type="idefics3", tied=False):
    processor = make_processor(model_type)
    text = tiny.SHAPE | {"model_type": "llama", "vocab_size": len(processor.tokenizer), "pad_token_id": 1}
    text |= {"eos_token_id": 1, "tie_word_embeddings": tied}
    vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text,
        vision_config=vision | {"image_size": TILE, "patch_size": 8},
        scale_factor=2,
        image_token_id=processor.image_token_id,
        pad_token_id=1,
        tie_word_embeddings=tied,
    )
    tiny.randomize(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def load_reference(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()


def reference_inputs(processor, messages, **settings):
    parts = [
        each if isinstance(each["content"], list) else user(each["content"]) | {"role": each["role"]}
        for each in messages
    ]
    images = [part["image"] for each in parts for part in each["content"] if part["type"] == "image"]
    text = processor.apply_chat_template(parts, add_generation_prompt=True)
    return processor(text=text, images=[images] if images else None, return_tensors="pt", **settings)


def reference_answer(model, inputs, count, **settings):
    with torch.no_grad():
        ids = model.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=None, **settings)
    return ids[0, inputs["input_ids"].shape[1] :].tolist()


def noise(seed, size=(70, 50), channels=3):
    pixels = np.random.default_rng(seed).integers(256, size=(size[1], size[0], channels), dtype=np.uint8)
    return Image.fromarray(pixels)


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(encoded(image)).decode()


def user(*items):
    """A message of texts and pictures."""
    parts = [
        {"type": "text", "text": each} if type(each) is str else {"type": "image", "image": each} for each in items
    ]
    return {"role": "user", "content": parts}
