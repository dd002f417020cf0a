"""From a recipe to a `Plan`."""

from dataclasses import dataclass, replace

from dinocli.data.decode.options import DecodeOptions
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.views.fitting import Preprocessing
from dinocli.data.views.spec import BatchSpec
from dinocli.errors import log
from dinocli.hardware import Hardware
from dinocli.methods.dinov2.method import plan_dinov2
from dinocli.model.backbone import BackboneSpec
from dinocli.plan import architecture, length
from dinocli.plan.cost import Workload
from dinocli.plan.inputs import inherit_inputs, measure_inputs
from dinocli.plan.machine import check_shares, plan_execution
from dinocli.plan.plan import OptimizerSpec, Plan, images_scored
from dinocli.plan.start import EarlierHeads, Start, prepare_start
from dinocli.recipe.checks import check_geometry
from dinocli.recipe.keys import changed
from dinocli.recipe.resolving import Resolver
from dinocli.recipe.schema import Recipe
from dinocli.recipe.unused import check_unused, overruled
from dinocli.weights.model import Model


@dataclass(frozen=True)
class Inputs:
    """What a recipe is planned for."""

    hardware: Hardware
    decoding: DecodeOptions
    images: ImageSet
    labelled: ImageSet | None = None


@dataclass(frozen=True)
class Planner:
    """Holds what the weights and the images decide, so that planning for any length is quick."""

    requested: Recipe
    recipe: Recipe
    inputs: Inputs
    arch: BackboneSpec
    preprocessing: Preprocessing
    start: Start | None = None

    @classmethod
    def fresh(
        cls, requested: Recipe, inputs: Inputs, init: Model | None = None, earlier: EarlierHeads | None = None
    ) -> "Planner":
        recipe = inherit_inputs(requested, init) if init else requested
        shaped = architecture.with_shape_of(recipe, init) if init else architecture.with_own_shape(recipe)
        check_unused(recipe)
        check_geometry(shaped)
        recipe, preprocessing = measure_inputs(shaped, inputs.images, inputs.decoding)
        if init and earlier:
            recipe = overruled(recipe, earlier.keys, "head.reuse", init.name)
        if init and not earlier and recipe.optimizer.head_warmup in (0, "0%"):
            log.warning(
                "This run starts from trained weights with a fresh head and no head warm-up, which usually "
                "wrecks them. Use `extends: adapt`, or set optimizer.head_warmup."
            )
        if (batch := recipe.train.batch_size) > (count := len(inputs.images)):
            log.warning(f"train.batch_size is {batch:,}, more than there are images. Using {count:,}.")
            recipe = changed(recipe, {"train.batch_size": count})
        start = prepare_start(recipe, preprocessing, init, earlier) if init else None
        arch = start.first.arch if start else architecture.fresh_architecture(recipe, len(preprocessing.mean))
        return cls(requested, recipe, inputs, arch, preprocessing, start)

    @property
    def steps(self) -> int | None:
        return length.steps_of(self.recipe, len(self.inputs.images))

    def plan(self, steps: int, evaluations: int | None = None) -> Plan:
        recipe, inputs, resolver = self.recipe, self.inputs, Resolver(self.recipe)
        for key, value in {"train.steps": steps, "train.epochs": None, "train.minutes": None}.items():
            resolver.set(key, value)
        model = architecture.model_spec(recipe, self.arch)
        method = plan_dinov2(resolver, len(inputs.images), steps)
        work = Workload(model, method, recipe.train.batch_size)
        check_shares(work)
        execution = plan_execution(resolver, work, inputs.hardware, steps)
        schedule = length.plan_schedule(resolver, steps)
        scored = images_scored(inputs.images, inputs.labelled)
        evaluations = evaluations or length.evaluations(recipe, work, steps, scored)
        cadence = length.plan_cadence(resolver, work, execution, steps, evaluations)
        optimizer, workers = recipe.optimizer, inputs.decoding.workers
        decoding = replace(
            inputs.decoding,
            workers=inputs.hardware.automatic_workers() if workers is None else workers,
            range=None,
            full_decode=recipe.data.full_decode,
        )
        return Plan(
            requested=self.requested,
            recipe=resolver.record(),
            model=model,
            method=method,
            batches=BatchSpec(work.batch_size, recipe.train.seed, method.views, self.arch.patch_size),
            schedule=schedule,
            optimizer=OptimizerSpec(
                optimizer.layer_decay,
                optimizer.patch_embed_lr_scale,
                optimizer.betas,
                optimizer.clip,
                optimizer.clip_by,
            ),
            cadence=cadence,
            execution=execution,
            preprocessing=self.preprocessing,
            decoding=self.preprocessing.applied_to(decoding),
            images=inputs.images,
            labelled=inputs.labelled,
            k=recipe.eval.k,
            start=self.start,
        )
