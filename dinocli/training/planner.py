"""From a recipe to a `Plan`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dinocli.data.image_set import ImageSet
from dinocli.data.preprocessing import Preprocessing
from dinocli.data.stacks import with_pages_as_bands
from dinocli.data.tiles import into_tiles
from dinocli.embedding.embedder import check_side
from dinocli.errors import UserError, log
from dinocli.evaluation.splits import sampled_sides, single_set_rows
from dinocli.hardware import Hardware
from dinocli.model.backbone import BackboneSpec
from dinocli.options import DecodeOptions
from dinocli.training import budget
from dinocli.training.augment import BatchSpec
from dinocli.training.budget import (
    check_shares,
    evaluations,
    plan_cadence,
    plan_execution,
    plan_schedule,
    steps_of,
)
from dinocli.training.folder import RunFolder
from dinocli.training.methods import policy_of
from dinocli.training.methods.base import Method, MethodContext
from dinocli.training.methods.coding_rate import plan_coding_rate
from dinocli.training.methods.dinov2.method import plan_dinov2
from dinocli.training.methods.distill import plan_distill
from dinocli.training.methods.refine import plan_refine
from dinocli.training.plan import OptimizerSpec, Plan, Workload, images_scored
from dinocli.training.recipe.checks import check_geometry, check_unused, overruled
from dinocli.training.recipe.keys import Resolver, changed
from dinocli.training.recipe.schedules import StepBudget
from dinocli.training.recipe.schema import Recipe
from dinocli.training.sizes import (
    Survey,
    automatic_batch,
    fresh_architecture,
    model_spec,
    size_for_length,
    small_size,
    survey,
    usual_size,
    with_shape_of,
    with_sizes,
)
from dinocli.training.start import (
    EarlierHeads,
    Start,
    frozen_blocks,
    inherit_inputs,
    measure_inputs,
    prepare_start,
    same_bands,
    student_side,
    student_start,
    suited_to,
    teacher_for,
    tiling_of,
    whole_patches,
)
from dinocli.weights.loading import load_model
from dinocli.weights.model import Model
from dinocli.weights.native import LAST, checkpoints_in, read_checkpoint

_METHODS: dict[str, Callable[[Resolver, MethodContext], Method[Any]]] = {
    "dinov2": plan_dinov2,
    "refine": plan_refine,
    "distill": plan_distill,
    "coding_rate": plan_coding_rate,
}


@dataclass(frozen=True)
class Inputs:
    """What a recipe is planned for."""

    hardware: Hardware
    decoding: DecodeOptions
    images: ImageSet
    labelled: ImageSet | None = None

    def decoding_for(self, preprocessing: Preprocessing) -> DecodeOptions:
        """The range is the model's by now, whatever the options asked for."""
        return preprocessing.applied_to(replace(self.decoding, range=None))

    def cut(self, requested: Recipe, recipe: Recipe) -> tuple["Inputs", Recipe]:
        """Settles the recipe's range and tiling, and cuts the images. A set with masks is cut later."""
        recipe = suited_to(recipe, requested, list(filter(None, [self.images, self.labelled])), self.decoding)
        data, labelled = recipe.data, self.labelled
        tiling = tiling_of(data, not requested.data.tile)
        decoding = replace(self.decoding, channels=data.channels, bands=data.bands, tiling=tiling)
        if data.range != "auto":  # by which a dark ground is told from tissue
            decoding = replace(decoding, range=data.range, deep_only=data.deep_only)
        labelled = labelled and with_pages_as_bands(labelled, decoding, silent=True)
        images = into_tiles(self.images, decoding, keeps_small=True)
        if (
            labelled
            and labelled.labels.used
            and (tiles := into_tiles(labelled, decoding, keeps_small=True)).tiles
        ):
            labelled = sampled_sides(
                tiles, single_set_rows(tiles, str(data.eval))[:2], recipe.eval.max_images
            )
        return replace(self, images=images, labelled=labelled), recipe


@dataclass(frozen=True)
class Planner:
    """Holds what the weights and the images decide, so that planning for any length is quick."""

    requested: Recipe
    recipe: Recipe
    inputs: Inputs
    arch: BackboneSpec
    preprocessing: Preprocessing
    frozen_blocks: int
    quarter_turns: bool
    start: Start | None = None
    feature_spread: float = 0
    small_size: int | None = None

    def plan(self, elapsed: float = 0) -> Plan:
        """`elapsed` is the seconds already spent, which count against train.minutes."""
        train = self.recipe.train
        if steps := steps_of(self.recipe, len(self.inputs.images), _batch_size(self.recipe, self.inputs)):
            return self.plan_for(StepBudget(list(train.course or [(0, steps)]), is_timed=bool(train.course)))
        seconds, steps = 60 * (train.minutes or 0) - elapsed, 1000
        for _ in range(3):  # the steps and the other work depend on each other, and soon settle
            plan = self.plan_for(StepBudget([(0, steps)], is_timed=True))
            steps = budget.first_estimate(seconds, plan)
        return self.plan_for(StepBudget([(0, steps)], is_timed=True))

    def plan_for(self, course: StepBudget) -> Plan:
        recipe, inputs, resolver, steps = self.recipe, self.inputs, Resolver(self.recipe), course.steps
        for key, value in {"train.steps": steps, "train.epochs": None, "train.minutes": None}.items():
            resolver.set(key, value)
        model, size = model_spec(recipe, self.arch, self.frozen_blocks), self.preprocessing.size
        own = self.start and self.start.reference_model
        start_flops = own.arch.forward_flops(own.size) if own else self.arch.forward_flops(size)
        batch_size = resolver.set("train.batch_size", _batch_size(recipe, inputs))
        context = MethodContext(
            model,
            size,
            self.small_size or size,
            self.quarter_turns,
            len(inputs.images),
            len(inputs.images.labels.names) if recipe.data.examples else 0,
            batch_size,
            course,
            start_flops,
            self.feature_spread,
        )
        method = _METHODS[recipe.method](resolver, context)
        work = Workload(model, method, batch_size)
        check_shares(work)
        execution = plan_execution(resolver, work, inputs.hardware, steps)
        schedule = plan_schedule(resolver, course, batch_size, method.rate_scale())
        scored = images_scored(method.images_used(len(inputs.images)), inputs.labelled)
        count = evaluations(recipe, work, steps, scored * self.arch.forward_flops(size))
        cadence = plan_cadence(resolver, work, execution, steps, count)
        optimizer, workers = recipe.optimizer, inputs.decoding.workers
        decoding = replace(
            inputs.decoding,
            workers=inputs.hardware.automatic_workers() if workers is None else workers,
            range=None,
            full_decode=recipe.data.full_decode,
            tiling=tiling_of(recipe.data),
        )
        bands = 0 if self.preprocessing.is_rgb else len(self.preprocessing.mean)
        return Plan(
            requested=self.requested,
            recipe=resolver.record(),
            model=model,
            method=method,
            batches=BatchSpec(work.batch_size, recipe.train.seed, method.views, self.arch.patch_size, bands),
            schedule=schedule,
            optimizer=OptimizerSpec(
                optimizer.layer_decay,
                optimizer.patch_embed_lr_scale,
                optimizer.betas,
                optimizer.clip,
                optimizer.clip_by,
                optimizer.muon,
            ),
            cadence=cadence,
            execution=execution,
            preprocessing=self.preprocessing,
            decoding=self.preprocessing.applied_to(decoding),
            images=inputs.images,
            labelled=inputs.labelled,
            k=recipe.eval.k,
            scores_pixels=recipe.eval.pixels,
            minutes=None if recipe.train.steps or recipe.train.epochs else recipe.train.minutes,
            start=self.start,
            origin=self.start.step0_model.origin if self.start else {},
        )


def _batch_size(recipe: Recipe, inputs: Inputs) -> int:
    given = recipe.train.batch_size
    return automatic_batch(len(inputs.images), inputs.hardware) if given == "auto" else given


def _with_head_warmup(recipe: Recipe) -> Recipe:
    """Warms up a new head, whose gradients would wreck trained weights, unless the user asked for 0."""
    key = "optimizer.head_warmup"
    is_chosen = recipe.given.get(key, -2) >= recipe.given.get("model.init", -1)
    if not policy_of(recipe).has_prototypes or is_chosen or recipe.optimizer.head_warmup not in (0, "0%"):
        return recipe
    log.info(f"The head is fresh and the backbone is trained, so {key} is auto.")
    return changed(recipe, {key: "auto"})


def _within_the_images(recipe: Recipe, inputs: Inputs) -> Recipe:
    images = len(inputs.images)
    for key, count in {
        "train.batch_size": recipe.train.batch_size,
        "refine.images": recipe.refine.images,
        "distill.images": recipe.distill.images,
    }.items():
        if count != "auto" and count > images:
            log.warning(f"{key} is {count:,}, more than there are images. Using {images:,}.")
            recipe = changed(recipe, {key: images})
    return recipe


def fresh_planner(requested: Recipe, inputs: Inputs) -> Planner:
    """Loads what a new run starts from, and settles all that the weights and the images decide."""
    init = load_model(requested.model.init) if requested.model.init else None
    if policy_of(requested).has_teacher:
        if requested.distill.teacher is None:
            raise UserError("distill needs a teacher. Give --teacher MODEL, such as a run of refine.")
        return _distilling_planner(requested, inputs, load_model(requested.distill.teacher), init)
    earlier = _earlier_heads(init) if init and requested.head.reuse else None
    return _ordinary_planner(requested, inputs, init, earlier)


def _ordinary_planner(
    requested: Recipe, inputs: Inputs, init: Model | None = None, earlier: EarlierHeads | None = None
) -> Planner:
    recipe = inherit_inputs(requested, init.preprocessing) if init else requested
    recipe = _with_head_warmup(recipe) if init and not earlier else recipe
    shaped = with_shape_of(recipe, init) if init else recipe
    check_unused(recipe)
    check_geometry(shaped)
    inputs, recipe = inputs.cut(requested, shaped)
    recipe, preprocessing = measure_inputs(recipe, inputs.images, inputs.decoding)
    if init and earlier:
        recipe = overruled(recipe, earlier.keys, "head.reuse", init.name)
    recipe = _within_the_images(recipe, inputs)
    if init is None:
        decoding = inputs.decoding_for(preprocessing)
        recipe = with_sizes(recipe, _batch_size(recipe, inputs), inputs.images, decoding, inputs.hardware)
        check_geometry(recipe)
        return settled_planner(requested, recipe, inputs, preprocessing)
    return _from_weights(requested, recipe, inputs, preprocessing, init, earlier)


def _distilling_planner(requested: Recipe, inputs: Inputs, teacher: Model, init: Model | None) -> Planner:
    """The files are read as the teacher reads them."""
    theirs, key = teacher.preprocessing, "distill.teacher"
    if init and same_bands(init.preprocessing, theirs):
        theirs = replace(theirs, mean=init.mean, std=init.std)
    recipe = inherit_inputs(requested, theirs, key)
    check_unused(recipe)
    inputs, recipe = inputs.cut(requested, recipe)
    recipe, preprocessing = measure_inputs(recipe, inputs.images, inputs.decoding)
    ready = teacher_for(recipe, teacher, preprocessing)
    seen = survey(ready, inputs.images, inputs.decoding_for(preprocessing), inputs.hardware)
    student = student_start(recipe, teacher, init, preprocessing, seen.like_photos)
    recipe = with_shape_of(recipe, student, "model.init" if init else key)
    if recipe.model.frozen_blocks == "auto" and student.width < (init or teacher).width:
        recipe = changed(recipe, {"model.frozen_blocks": 0})  # slices of a block do not work as they are
    check_geometry(recipe)
    recipe = _within_the_images(recipe, inputs)
    log.info(f"The teacher is {teacher.name}: {teacher.arch.describe()}, at {teacher.size} px.")
    return _from_weights(requested, recipe, inputs, preprocessing, student, None, ready, seen)


def _from_weights(
    requested: Recipe,
    recipe: Recipe,
    inputs: Inputs,
    preprocessing: Preprocessing,
    init: Model,
    earlier: EarlierHeads | None,
    teacher: Model | None = None,
    seen: Survey | None = None,
) -> Planner:
    size, turns = recipe.crops.global_.size, recipe.crops.quarter_turns
    frozen, decoding = frozen_blocks(recipe, init), inputs.decoding_for(preprocessing)
    policy = policy_of(recipe)
    if not seen and (size == "auto" or turns == "auto" or policy.uses_survey):
        small = prepare_start(recipe, replace(preprocessing, size=small_size(init)), init, None).init_model
        seen = survey(small, inputs.images, decoding, inputs.hardware)
    seen = seen or Survey(0, has_an_up=False)
    turns = not seen.has_an_up if turns == "auto" else turns
    # On images like photos, a smaller size loses more than a short run wins back.
    affordable = init.size
    if (size == "auto" or policy.keeps_size) and not seen.like_photos:
        batch_size = _batch_size(recipe, inputs)
        affordable = size_for_length(recipe, batch_size, init, inputs.images, decoding, inputs.hardware)
    if size == "auto":
        size = max(affordable, usual_size(init)) if policy.keeps_size else affordable
        if teacher and not init.arch.fixed_size:
            size = student_side(requested, min(size, teacher.size), init.patch_size, seen.like_photos)
    check_side(size, init)
    half = whole_patches(size // 2, init.patch_size)
    small_side = min(max(affordable, half), size) if affordable < init.size else size
    choices = {"crops.global.size": size, "model.frozen_blocks": frozen, "crops.quarter_turns": turns}
    recipe, preprocessing = changed(recipe, choices), replace(preprocessing, size=size)
    start = prepare_start(recipe, preprocessing, init, earlier)
    start = start.under(teacher) if teacher else start
    return Planner(
        requested,
        recipe,
        inputs,
        start.init_model.arch,
        preprocessing,
        frozen,
        turns,
        start,
        seen.feature_spread,
        small_side,
    )


def settled_planner(
    requested: Recipe,
    recipe: Recipe,
    inputs: Inputs,
    preprocessing: Preprocessing,
    arch: BackboneSpec | None = None,
) -> Planner:
    """Plan from scratch or from a stored run, where nothing is left for starting weights to decide."""
    size, frozen, turns = (recipe.crops.global_.size, recipe.model.frozen_blocks, recipe.crops.quarter_turns)
    assert size != "auto" and frozen != "auto" and turns != "auto"
    arch = arch or fresh_architecture(recipe, len(preprocessing.mean))
    return Planner(requested, recipe, inputs, arch, replace(preprocessing, size=size), frozen, turns)


def _earlier_heads(init: Model) -> EarlierHeads:
    folder = RunFolder(Path(init.source).parent)
    record, checkpoints = folder.record(), checkpoints_in(folder.checkpoints)
    if record is None or not checkpoints:
        raise UserError(
            f"head.reuse needs one of our runs with its checkpoints, and {init.name} is not one. Set "
            "it to false."
        )
    if init.step is None or init.step not in checkpoints:
        raise UserError(
            f"The heads of step {init.step} are no longer kept. For head.reuse, start from "
            f"{folder.path / LAST}."
        )
    return EarlierHeads.of(record["resolved"], read_checkpoint(checkpoints[init.step])[1])
