"""Fine-tuning with transformers and peft alone. Each step takes the whole data set, so packing plays no part."""

import copy
import json

import peft
import torch
import torch.nn.functional as F
import transformers

from tests import tiny


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def turns(tokenizer, messages, first=0):
    """For each of the assistant's turns: the ids of its prompt, and of its text and EOS."""
    for at, message in enumerate(messages):
        if at >= first and message["role"] == "assistant":
            prompt = tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True, return_dict=False)
            yield prompt, tokenizer.encode(message["content"] + tokenizer.eos_token, add_special_tokens=False)


def log_probs(model, prompt, answer):
    ids = torch.tensor([prompt + answer])
    logits = model(input_ids=ids, use_cache=False, logits_to_keep=len(answer) + 1).logits[0, :-1]
    # Over a large vocabulary, torch's fp32 softmax is off by 1e-5 where the model is sure.
    return -F.cross_entropy(logits.double(), torch.tensor(answer), reduction="none")


def load(name, lora=None, kind=transformers.AutoModelForCausalLM, **options):
    """With the adapter that `seed_everything: 0` draws."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = kind.from_pretrained(name, dtype=torch.float32, **options)
        if lora is not None:
            model = peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": "all-linear"} | lora))
    return model.train()


def supervised(examples):
    return lambda model, _: -torch.cat([log_probs(model, *example) for example in examples]).mean()


def chats(tokenizer, path):
    return supervised([turn for record in records(path) for turn in turns(tokenizer, record["messages"])])


def text(tokenizer, path):
    ids = tokenizer.encode(path.read_text().strip("\n") + tokenizer.eos_token)
    return supervised([(ids[:1], ids[1:])])


def preferences(tokenizer, path, model, beta):
    reference = copy.deepcopy(model).requires_grad_(False)

    def ratio(model, record, side):
        found = turns(tokenizer, record["prompt"] + record[side], len(record["prompt"]))
        return sum((log_probs(model, *turn) - log_probs(reference, *turn)).sum() for turn in found)

    def loss(model, _):
        margins = [ratio(model, each, "chosen") - ratio(model, each, "rejected") for each in records(path)]
        return -F.logsigmoid(beta * torch.stack(margins)).mean()

    return loss


def train(model, objective, steps, rate):
    """With SGD. Also gives the weights `before`, and the `model` after, with any adapter merged."""
    is_adapted = isinstance(model, peft.PeftModel)
    before = {
        name: x.clone() for name, x in (copy.deepcopy(model).unload() if is_adapted else model).state_dict().items()
    }
    optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], rate)
    result = tiny.train(model, range(steps), objective, optimizer)
    return {
        "losses": result["losses"],
        "norms": result["norms"],
        "before": before,
        "model": model.merge_and_unload() if is_adapted else model,
    }
