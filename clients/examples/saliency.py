"""Print each input token's influence on the likeliest next token, calling each stage in turn.

python saliency.py MODEL SCHEDULER TOKEN...
"""

import sys

import numpy as np

from hecopipe import client


def main(model: str, scheduler: str, *tokens: str) -> None:
    with client.connect(scheduler) as cluster:
        stages = cluster.load(model).stages
        inputs = [np.array([list(map(int, tokens))])]
        for stage in stages:
            inputs.append(stage.forward(inputs[-1]))
        logits = inputs.pop()

        gradient = np.zeros_like(logits)
        gradient[0, -1, logits[0, -1].argmax()] = 1
        for stage in reversed(stages):
            gradient = stage.backward(inputs.pop(), gradient)
    for token, saliency in zip(tokens, np.linalg.norm(gradient[0], axis=-1), strict=True):
        print(token, saliency)


if __name__ == "__main__":
    main(*sys.argv[1:])
