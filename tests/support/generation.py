"""Small models that generate, and a backend that shows what becomes of their caches."""

import collections

import torch
import transformers

from support.plugins import Interpreted

VOCABULARY = 64
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "initializer_range": 0.4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}


def causal(kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**SMALL, **settings})
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def llama(**settings):
    return causal("llama", **{"max_position_embeddings": 2**17, **settings})


def bart():
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.BartConfig(
        vocab_size=VOCABULARY, d_model=16, max_position_embeddings=100, init_std=0.5, forced_eos_token_id=None, **both
    )
    return transformers.BartForConditionalGeneration(config).eval()


def tokenizer(chat_template=None):
    """Its words are w3, w4 and so on."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<pad>", "<s>", "<unk>", *(f"w{number}" for number in range(3, VOCABULARY))]
    inner = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=chat_template, **special)


def prompt(*lengths, side="left"):
    ids = torch.randint(
        3, VOCABULARY, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(lengths[0])
    )
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": ids * mask, "attention_mask": mask}


def assert_generates_alike(fast, model, make=dict, **arguments):
    """`make` gives arguments that a call uses up."""
    settings = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True, **arguments}
    outputs = []
    for each in (fast, model):
        torch.manual_seed(1)
        outputs.append(each.generate(**settings, **make()))
    actual, expected = outputs
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-3, atol=1e-3)
    return actual, expected


def new_tokens(model, ids, **settings):
    """What `generate` adds to one prompt, which is a list."""
    given = torch.tensor([ids])
    return model.generate(given, attention_mask=torch.ones_like(given), **settings)[0, len(ids) :].tolist()


def text(length, seed=0):
    return torch.randint(3, VOCABULARY - 1, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


class Handle:
    def __init__(self, tensor):
        self.tensor, self.shape = tensor.clone(), tensor.shape


class OnDevice(Interpreted):
    """A handle is good for one run. `seen` counts transfers, their bytes, and runs by their first input's shape."""

    seen = collections.Counter()  # noqa: RUF012

    def __init__(self, request):
        super().__init__(request)
        self.carried, self.request = dict(request.carried), request

    def put(self, tensor):
        self.seen.update({"put": 1, "cache put": tensor.dim() == 4, "bytes": tensor.nbytes})
        return Handle(tensor)

    def get(self, handle):
        self.seen.update({"get": 1, "cache got": handle.tensor.dim() == 4, "bytes": handle.tensor.nbytes})
        return handle.tensor.clone()

    def takes_handles_of(self, other):
        return True

    def run(self, inputs):
        self.seen[tuple(inputs[0].shape)] += 1
        results = super().run([vars(x).pop("tensor") if i in self.carried else x for i, x in enumerate(inputs)])
        results = [Handle(result) if i in self.carried.values() else result for i, result in enumerate(results)]
        self.seen["bytes"] += sum(each.nbytes for each in (*inputs, *results) if not isinstance(each, Handle))
        return results
