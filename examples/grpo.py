"""Group-relative policy optimisation: the answers to a prompt share its computation: python -m examples.grpo"""

import lightning as L
import torch
import torch.nn.functional as F

from examples import small
from lightning_seqpar import SequenceParallelMixin


def roll_out(model, prompt, group_size=4, new_tokens=12):
    """Sample answers to one prompt, and rate each against the others. Here, more even tokens are better."""
    ids = torch.tensor([list(prompt.encode("ascii"))] * group_size, device=model.device)
    ids = model.generate(ids, do_sample=True, max_new_tokens=new_tokens, min_new_tokens=new_tokens)
    rewards = (ids[:, len(prompt) :] % 2 == 0).float().mean(1)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    # The last token of the prompt predicts the first of the answer.
    predicts_answer = F.pad(torch.ones_like(ids[:, len(prompt) :]), (len(prompt) - 1, 1))
    return {"input_ids": ids, "predicts_answer": predicts_answer, "advantages": advantages}


class GRPO(SequenceParallelMixin, L.LightningModule):
    loss_reduction = "sample"

    def __init__(self):
        super().__init__()
        self.model = small.causal_lm()

    def training_step(self, prompt, batch_idx):
        # The ranks of a group share their random stream, so they all sample the same answers.
        with self.unsharded():
            rollout = roll_out(self.model, prompt)
        log_probs = self.token_log_probs(self.model, rollout)
        ratio = (log_probs - log_probs.detach()).exp()
        return self.token_mean(-ratio * rollout["advantages"][:, None], rollout["predicts_answer"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def build():
    L.seed_everything(0)
    return GRPO(), ["What is two and two?", "Name a colour.", "Count to ten, slowly."]


def main():
    module, batches = build()
    small.trainer().fit(module, small.loader(batches))


if __name__ == "__main__":
    main()
