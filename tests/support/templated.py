"""Tiny models whose templates and embeddings have the quirks of some published ones."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

END = 256
_ANSWER = "t.content.split('</think>')[-1].lstrip()"
_THINKING = "'<think>' ~ t.get('reasoning_content', '') ~ '</think>' ~ t.content"


def _turns(body="t.content", test="true"):
    return (
        "{% for t in messages %}{% if " + test + " %}<|im_start|>{{ t.role }}\n"
        "{{ " + body + " }}<|im_end|>\n{% endif %}{% endfor %}"
        "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )


TEMPLATES = {
    "plain": _turns(),
    "drops-system": _turns(test="t.role != 'system' or messages[-1].role == 'user'"),
    "drops-thoughts": _turns(_ANSWER),
    "thinking": _turns(f"({_THINKING}) if loop.last and t.role == 'assistant' else {_ANSWER}"),
    "strict": "{{ raise_exception('a user must begin') if messages[0].role != 'user' }}" + _turns(),
    "untrained-end": _turns(),
    "end-beyond-embedding": None,
}


def write_templated_model(folder, name, *, tied=False):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(["<|im_end|>", "<|im_start|>"])
    PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<|im_end|>", chat_template=TEMPLATES[name]
    ).save_pretrained(folder)
    rows = END if name == "end-beyond-embedding" else 320
    torch.manual_seed(0)
    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=rows,
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=2,
            bos_token_id=None,
            eos_token_id=min(END, rows - 1),
            tie_word_embeddings=tied,
        )
    )
    head = model.lm_head.weight.data.normal_(0, 0.25)
    if name == "untrained-end":
        head[END:] = head[END].clone() + 1e-4 * torch.randn(rows - END, 64)
    model.save_pretrained(folder)
    return folder
