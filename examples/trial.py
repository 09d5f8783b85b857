"""Does the recommended policy beat training for fewer steps? This takes about a minute."""

import torch
import torch.nn.functional as F

import gradsift
from gradsift.demo.gpt import GPT
from gradsift.demo.text import python_reference

STEPS = 150
text = python_reference()


def loss_on(model, windows):
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def train(steps, seed, attach):
    torch.manual_seed(seed)
    model = GPT(text.vocabulary, context=32, width=64, depth=4)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    # It ends at `steps`, so that the control gets a whole schedule too.
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    with attach(model, optimizer) as run:
        for _ in range(steps):
            starts = torch.randint(len(text.train) - 33, (16, 1))
            loss = loss_on(model, text.train[starts + torch.arange(33)])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            run.log(loss=loss)
    with torch.no_grad():
        return {"held_out_loss": loss_on(model, text.held_out.unfold(0, 33, 33))}


train(STEPS, 99, gradsift.profile)
policy = gradsift.recommend(total_steps=STEPS)
print(gradsift.trial(train, policy, total_steps=STEPS, metric="held_out_loss"))
