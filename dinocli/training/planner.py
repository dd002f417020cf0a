"""From a recipe to a `Plan`."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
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
from dinocli.training import budget, timing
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
    IMAGES_FOR_A_PARAMETER,
    STEPS_FOR_OWN_SIZE,
    Survey,
    batch_sizes,
    fill_own_size,
    fresh_architecture,
    model_spec,
    rungs,
    small_size,
    survey,
    usual_size,
    with_shape_of,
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


_GAIN_THAT_REPAYS_A_LARGER_BATCH = 1.15  # in speed; a guess, since it also leaves fewer steps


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
        data = recipe.data
        labelled = self.labelled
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
    _rates: dict[int, float] = field(default_factory=dict, init=False)  # by batch size

    @property
    def batch_sizes(self) -> list[int]:
        return batch_sizes(self.recipe, len(self.inputs.images), self.inputs.hardware)

    def _steps(self) -> int | None:
        return steps_of(self.recipe, len(self.inputs.images), self.batch_sizes[0])

    @property
    def _seconds(self) -> float:
        return 60 * (self.recipe.train.minutes or 0)

    def draft(self, batch_size: int) -> Plan:
        """A plan with no step timed. Its length, if that is in minutes, is a placeholder."""
        if steps := self._steps():
            entries = self.recipe.train.course
            return self.plan_for(
                StepBudget(list(entries or [(0, steps)]), is_timed=bool(entries)), batch_size
            )
        return self.plan_for(StepBudget([(0, 1000)], is_timed=True), batch_size)

    def _rate(self, batch_size: int) -> float:
        if batch_size not in self._rates:
            self._rates[batch_size] = timing.step_rate(self.draft(batch_size), self._seconds)
        return self._rates[batch_size]

    def affords(self, images: int) -> bool:
        """Whether the run is long enough to train on so many images."""
        batch_size = self.batch_sizes[-1]
        if steps := self._steps():
            return steps * batch_size >= images
        needed = images / batch_size * self.draft(batch_size).workload.step_flops() / self._seconds
        # Most often the device's peak already says no, and then no step has to be timed.
        return needed <= timing.matrix_rate(self.inputs.hardware) and needed <= self._rate(batch_size)

    def plan(self, elapsed: float = 0) -> Plan:
        """`elapsed` is the seconds already spent, which count against train.minutes."""
        began = time.monotonic()
        batch_size, *larger = self.batch_sizes
        plan = self.draft(batch_size)
        if self._steps():
            return plan
        for size in larger:
            if self._rate(size) < _GAIN_THAT_REPAYS_A_LARGER_BATCH * self._rate(batch_size):
                break
            batch_size = size
        rate = self._rate(batch_size)
        seconds = self._seconds - elapsed - (time.monotonic() - began)
        for _ in range(4):  # the steps and the other work depend on each other, and soon settle
            steps = budget.first_estimate(seconds, plan, rate)
            plan = self.plan_for(StepBudget([(0, steps)], is_timed=True), batch_size)
        return plan

    def plan_for(self, step_budget: StepBudget, batch_size: int) -> Plan:
        recipe = self.recipe
        inputs = self.inputs
        resolver = Resolver(self.recipe)
        steps = step_budget.steps
        for key, value in {"train.steps": steps, "train.epochs": None, "train.minutes": None}.items():
            resolver.set(key, value)
        model = model_spec(recipe, self.arch, self.frozen_blocks)
        size = self.preprocessing.size
        own = self.start and self.start.reference_model
        start_flops = own.arch.forward_flops(own.size) if own else self.arch.forward_flops(size)
        resolver.set("train.batch_size", batch_size)
        muon = resolver.auto("optimizer.muon", recipe.optimizer.muon, not recipe.data.examples)
        context = MethodContext(
            model,
            size,
            self.small_size or size,
            self.quarter_turns,
            len(inputs.images),
            int((inputs.images.labels.codes >= 0).sum()) if recipe.data.examples else 0,
            len(inputs.images.labels.names) if recipe.data.examples else 0,
            batch_size,
            muon,
            step_budget,
            start_flops,
            self.feature_spread,
        )
        method = _METHODS[recipe.method](resolver, context)
        work = Workload(model, method, batch_size)
        check_shares(work)
        execution = plan_execution(resolver, work, inputs.hardware, steps)
        schedule = plan_schedule(resolver, step_budget, batch_size, method.rate_scale())
        scored = images_scored(method.images_used(len(inputs.images)), inputs.labelled)
        count = evaluations(recipe, work, steps, scored * self.arch.forward_flops(size))
        cadence = plan_cadence(resolver, work, execution, steps, count)
        optimizer = recipe.optimizer
        workers = inputs.decoding.workers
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
                muon,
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
    if policy_of(requested).distills:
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
        return _from_scratch(requested, recipe, inputs, preprocessing)
    return _from_weights(requested, recipe, inputs, preprocessing, init, earlier)


def _from_scratch(requested: Recipe, recipe: Recipe, inputs: Inputs, preprocessing: Preprocessing) -> Planner:
    """The largest model and size that the run is long enough for."""
    ladder = rungs(recipe, inputs.images, inputs.decoding_for(preprocessing))
    chosen = settled_planner(requested, next(ladder), inputs, preprocessing)
    for rung in (rung for rung in ladder if rung != chosen.recipe):
        larger = settled_planner(requested, rung, inputs, preprocessing)
        if not larger.affords(IMAGES_FOR_A_PARAMETER * larger.arch.parameter_count()):
            break
        chosen = larger
    return chosen


def _distilling_planner(requested: Recipe, inputs: Inputs, teacher: Model, init: Model | None) -> Planner:
    """The files are read as the teacher reads them."""
    theirs = teacher.preprocessing
    key = "distill.teacher"
    if init and same_bands(init.preprocessing, theirs):
        theirs = replace(theirs, mean=init.mean, std=init.std)
    recipe = inherit_inputs(requested, theirs, key)
    check_unused(recipe)
    inputs, recipe = inputs.cut(requested, recipe)
    recipe, preprocessing = measure_inputs(recipe, inputs.images, inputs.decoding)
    ready = teacher_for(recipe, teacher, preprocessing)
    seen = survey(ready, inputs.images, inputs.decoding_for(preprocessing), inputs.hardware)
    student = student_start(recipe, teacher, init, preprocessing, seen.like_photos)
    recipe = with_shape_of(recipe, student, "model.init" if init else key, is_student=True)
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
    size = recipe.crops.global_.size
    given_turns = recipe.crops.quarter_turns
    frozen = frozen_blocks(recipe, init)
    decoding = inputs.decoding_for(preprocessing)
    policy = policy_of(recipe)
    if not seen and (size == "auto" or given_turns == "auto" or policy.uses_survey):
        small = prepare_start(recipe, replace(preprocessing, size=small_size(init)), init, None).init_model
        seen = survey(small, inputs.images, decoding, inputs.hardware)
    seen = seen or Survey(0, has_an_up=False)
    turns = not seen.has_an_up if given_turns == "auto" else given_turns
    like_photos = seen.like_photos
    spread = seen.feature_spread

    def at_most(affordable: int) -> Planner:
        """`affordable` is the side that the run can pay for in most steps."""
        side = size
        if side == "auto":
            side = max(affordable, usual_size(init)) if policy.keeps_size else affordable
            if teacher and not init.arch.fixed_size:
                side = student_side(requested, min(side, teacher.size), init.patch_size, like_photos)
        check_side(side, init)
        half = whole_patches(side // 2, init.patch_size)
        small_side = min(max(affordable, half), side) if affordable < init.size else side
        choices = {"crops.global.size": side, "model.frozen_blocks": frozen, "crops.quarter_turns": turns}
        settled = changed(recipe, choices)
        sized = replace(preprocessing, size=side)
        start = prepare_start(settled, sized, init, earlier)
        start = start.under(teacher) if teacher else start
        arch = start.init_model.arch
        return Planner(requested, settled, inputs, arch, sized, frozen, turns, start, spread, small_side)

    own = at_most(init.size)
    # On images like photos, a smaller size loses more than a short run wins back.
    if like_photos or not (size == "auto" or policy.keeps_size) or small_size(init) == init.size:
        return own
    is_long = own.affords(STEPS_FOR_OWN_SIZE * own.batch_sizes[0])
    return own if is_long and fill_own_size(init, inputs.images, decoding) else at_most(small_size(init))


def settled_planner(
    requested: Recipe,
    recipe: Recipe,
    inputs: Inputs,
    preprocessing: Preprocessing,
    arch: BackboneSpec | None = None,
) -> Planner:
    """Plan from scratch or from a stored run, where nothing is left for starting weights to decide."""
    size = recipe.crops.global_.size
    frozen = recipe.model.frozen_blocks
    turns = recipe.crops.quarter_turns
    assert size != "auto" and frozen != "auto" and turns != "auto"
    arch = arch or fresh_architecture(recipe, len(preprocessing.mean))
    return Planner(requested, recipe, inputs, arch, replace(preprocessing, size=size), frozen, turns)


def _earlier_heads(init: Model) -> EarlierHeads:
    folder = RunFolder(Path(init.source).parent)
    record = folder.record()
    checkpoints = checkpoints_in(folder.checkpoints)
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
