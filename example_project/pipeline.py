"""The pipeline of README.md, from Python."""

import sys

import rayjob

with rayjob.connect() as cluster:  # the project's default cluster
    prepare = rayjob.submit("prepare", cluster=cluster)
    sweep = rayjob.submit_sweep(
        "train",
        parameters={"rate": [0.01, 0.2]},
        args=["--rate", "{rate}"],
        after=prepare,
        cluster=cluster,
    )
    result = sweep.wait()
    if result.exit_code:
        sys.exit(result.message)

    best = sweep.best("metrics.json:validation.loss")
    print("best:", best.parameters)
    evaluate = rayjob.submit("evaluate", inputs=[(best, "model.json")], cluster=cluster)
    sys.exit(evaluate.wait(sys.stdout.buffer).exit_code)
