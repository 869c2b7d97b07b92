"""`jaxnn finetune`."""

import jax.numpy as jnp

from jaxnn.cli import arguments
from jaxnn.cli.destination import destination
from jaxnn.cli.models import described
from jaxnn.cli.process import silence_orbax, use_a_device_for_each_core
from jaxnn.cli.training import checkpoints_of, introduce, save
from jaxnn.data.datasets.files import reading_once
from jaxnn.errors import located, require, warn
from jaxnn.files import contents, load
from jaxnn.tasks.evaluation import headline, measure, predictor_for, score
from jaxnn.tasks.finetuning import plan_for, trainable
from jaxnn.tasks.finetuning.plan import Settings

_LARGEST_DEFAULT_BATCH = 32


@reading_once()
def finetune(args: arguments.Finetune) -> None:
    use_a_device_for_each_core(args.batch_size or _LARGEST_DEFAULT_BATCH)
    silence_orbax()
    net = described(load(args.model), args)
    require(
        args.in_float or not (args.bf16 and net.graph.is_quantized),
        f"{args.model}: is quantised, so --bf16 needs --float",
    )
    dtype = jnp.dtype(jnp.bfloat16) if args.bf16 else None
    settings = Settings(
        args.val,
        args.epochs,
        args.freeze,
        args.rate,
        args.batch_size,
        args.mirror,
        args.seed,
        dtype,
    )
    with destination(net, args.output):
        predictor = trainable(
            net.dequantized() if args.in_float else net, args.size, args.data, settings
        )
        print(f"input: {predictor.preprocessing}\ntask: {predictor.reading()}", flush=True)
        plan = plan_for(predictor, args.data, settings)
        with located(args.output):
            contents(plan.net, args.output)  # What cannot be saved is refused before the training.
        introduce(plan)
        size = None if plan.preprocessing.size else args.size  # The new net declares its own.
        before = measure(predictor_for(plan.net, size), plan.validation)
        print(headline(before, "before"), flush=True)
        with checkpoints_of(args.output) as checkpoints:
            saved = save(plan.train(settings, checkpoints), args.output)
        after = measure(predictor_for(load(args.output), size), plan.validation)
        print(f"{headline(after, 'after')}, from the saved file\nsaved {saved}")
        if score(after) < score(before):
            warn("the model has become worse on the validation data: try a lower --rate")
