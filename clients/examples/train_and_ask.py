"""Fine-tune a model on a file of questions and answers, and ask it a question.

python train_and_ask.py MODEL DATA OUT QUESTION [SCHEDULER]
"""

import sys

from hecopipe import client


def main(model: str, data: str, out: str, question: str, scheduler: str = "") -> None:
    with client.connect(scheduler) if scheduler else client.local(2, model=model) as cluster:
        job = cluster.submit(model, data)
        for step in job.watch():
            print(f"step {step.step}: loss {step.loss:.3f}", file=sys.stderr)
        job.fetch(out)
        job.delete()
        for token in cluster.load(out).stream(question, max_new_tokens=40):
            print(token.text, end="", flush=True)
        print()


if __name__ == "__main__":
    main(*sys.argv[1:])
