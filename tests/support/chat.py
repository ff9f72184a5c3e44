"""A tiny model whose tokenizer joins a space to the next word, and has a chat template."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from support.models import write_model

# Like SmolLM2's, it does not mark the replies.
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SPECIAL = ["<s>", "<|start|>", "<|end|>"]
VOCABULARY = 320


def write_tokenizer(folder, template=TEMPLATE, more_special=(), adds_start=False):
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=SPECIAL,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    inner.train_from_iterator(["The sky is blue.", "user", "assistant", "system"], trainer)
    inner.add_special_tokens(list(more_special))
    if adds_start:
        inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    ends = {"bos_token": "<s>", "eos_token": "<|end|>", "pad_token": "<|end|>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **ends)
    tokenizer.save_pretrained(folder)


def write_chat_model(folder, template=TEMPLATE, adds_start=False, architecture="llama", **changes):
    ids = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 2}
    write_model(folder, architecture, vocab_size=VOCABULARY, **ids, **changes)
    write_tokenizer(folder, template, adds_start=adds_start)
    return folder
