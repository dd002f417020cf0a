"""From a recipe to a `Plan`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from dinocli.analysis.split import sampled_sides, single_set_rows
from dinocli.data.options import DecodeOptions
from dinocli.data.sources.frames import with_pages_as_bands
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.tiles import into_tiles
from dinocli.data.views.fitting import Preprocessing
from dinocli.data.views.spec import BatchSpec
from dinocli.errors import log
from dinocli.features.embedder import check_side
from dinocli.hardware import Hardware
from dinocli.methods.base import Basis, Method
from dinocli.methods.coding_rate.method import plan_coding_rate
from dinocli.methods.dinov2.method import plan_dinov2
from dinocli.methods.distill.method import plan_distill
from dinocli.methods.refine.method import plan_refine
from dinocli.model.backbone import BackboneSpec
from dinocli.plan import architecture, budget, length
from dinocli.plan.cost import Workload
from dinocli.plan.inputs import inherit_inputs, measure_inputs, suited_to, tiling_of
from dinocli.plan.machine import check_shares, plan_execution
from dinocli.plan.plan import OptimizerSpec, Plan, images_scored
from dinocli.plan.sizing import automatic_batch, with_sizes
from dinocli.plan.start import EarlierHeads, Start, frozen_blocks, prepare_start
from dinocli.plan.student import largest_side, same_bands, student_start, teacher_for
from dinocli.plan.survey import size_for_length, small_size, survey
from dinocli.recipe.checks import check_geometry
from dinocli.recipe.keys import changed
from dinocli.recipe.resolving import Resolver
from dinocli.recipe.schedules import Course
from dinocli.recipe.schema import Recipe
from dinocli.recipe.unused import check_unused, overruled
from dinocli.weights.model import Model

_METHODS: dict[str, Callable[[Resolver, Basis], Method[Any]]] = {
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

    def cut(self, requested: Recipe, recipe: Recipe) -> tuple["Inputs", Recipe]:
        """Into tiles, if the recipe has them. A set with masks cuts itself."""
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
    at_home: float = 0

    @classmethod
    def fresh(
        cls, requested: Recipe, inputs: Inputs, init: Model | None = None, earlier: EarlierHeads | None = None
    ) -> "Planner":
        recipe = inherit_inputs(requested, init.preprocessing) if init else requested
        recipe = _with_head_warmup(recipe) if init and not earlier else recipe
        shaped = architecture.with_shape_of(recipe, init) if init else recipe
        check_unused(recipe)
        check_geometry(shaped)
        inputs, recipe = inputs.cut(requested, shaped)
        recipe, preprocessing = measure_inputs(recipe, inputs.images, inputs.decoding)
        if init and earlier:
            recipe = overruled(recipe, earlier.keys, "head.reuse", init.name)
        recipe = _within_the_images(recipe, inputs)
        if init is None:
            decoding = preprocessing.applied_to(replace(inputs.decoding, range=None))
            recipe = with_sizes(recipe, _batch_size(recipe, inputs), inputs.images, decoding, inputs.hardware)
            check_geometry(recipe)
            return cls.settled(requested, recipe, inputs, preprocessing)
        return cls._from_weights(requested, recipe, inputs, preprocessing, init, earlier)

    @classmethod
    def with_teacher(cls, requested: Recipe, inputs: Inputs, teacher: Model, init: Model | None) -> "Planner":
        """The files are read as the teacher reads them."""
        theirs, key = teacher.preprocessing, "distill.teacher"
        if init and same_bands(init.preprocessing, theirs):
            theirs = replace(theirs, mean=init.mean, std=init.std)
        recipe = inherit_inputs(requested, theirs, key)
        check_unused(recipe)
        inputs, recipe = inputs.cut(requested, recipe)
        recipe, preprocessing = measure_inputs(recipe, inputs.images, inputs.decoding)
        student = student_start(recipe, teacher, init, preprocessing)
        recipe = architecture.with_shape_of(recipe, student, "model.init" if init else key)
        if recipe.model.frozen_blocks == "auto" and student.width < (init or teacher).width:
            recipe = changed(recipe, {"model.frozen_blocks": 0})  # slices of a block do not work as they are
        check_geometry(recipe)
        recipe, teacher = (
            _within_the_images(recipe, inputs),
            teacher_for(recipe, teacher, preprocessing),
        )
        log.info(f"The teacher is {teacher.name}: {teacher.arch.describe()}, at {teacher.size} px.")
        return cls._from_weights(requested, recipe, inputs, preprocessing, student, None, teacher)

    @classmethod
    def _from_weights(
        cls,
        requested: Recipe,
        recipe: Recipe,
        inputs: Inputs,
        preprocessing: Preprocessing,
        init: Model,
        earlier: EarlierHeads | None,
        teacher: Model | None = None,
    ) -> "Planner":
        size, turns, at_home = recipe.crops.global_.size, recipe.crops.quarter_turns, 0.0
        frozen, decoding = (
            frozen_blocks(recipe, init),
            preprocessing.applied_to(replace(inputs.decoding, range=None)),
        )
        if size == "auto" or turns == "auto" or recipe.method == "refine":
            small = (
                teacher
                or prepare_start(recipe, replace(preprocessing, size=small_size(init)), init, None).first
            )
            seen = survey(small, inputs.images, decoding, inputs.hardware)
            turns, at_home = not seen.has_an_up if turns == "auto" else turns, seen.at_home
        if size == "auto":  # at home, a smaller size loses more than a short run wins back
            size = (
                init.size
                if at_home
                else size_for_length(
                    recipe, _batch_size(recipe, inputs), init, inputs.images, decoding, inputs.hardware
                )
            )
            if teacher and not init.arch.fixed_size:
                size = min(size, largest_side(requested, teacher, init.patch_size))
        check_side(size, init)
        choices = {"crops.global.size": size, "model.frozen_blocks": frozen, "crops.quarter_turns": turns}
        recipe, preprocessing = changed(recipe, choices), replace(preprocessing, size=size)
        start = prepare_start(recipe, preprocessing, init, earlier)
        start = start.under(teacher) if teacher else start
        return cls(requested, recipe, inputs, start.first.arch, preprocessing, frozen, turns, start, at_home)

    @classmethod
    def settled(
        cls,
        requested: Recipe,
        recipe: Recipe,
        inputs: Inputs,
        preprocessing: Preprocessing,
        arch: BackboneSpec | None = None,
    ) -> "Planner":
        """From scratch or from a stored run, where nothing is left for starting weights to decide."""
        size, frozen, turns = (
            recipe.crops.global_.size,
            recipe.model.frozen_blocks,
            recipe.crops.quarter_turns,
        )
        assert size != "auto" and frozen != "auto" and turns != "auto"
        arch = arch or architecture.fresh_architecture(recipe, len(preprocessing.mean))
        return cls(requested, recipe, inputs, arch, replace(preprocessing, size=size), frozen, turns)

    def plan(self, elapsed: float = 0) -> Plan:
        """`elapsed` is the seconds that a length in minutes has lost already."""
        train = self.recipe.train
        if steps := length.steps_of(
            self.recipe, len(self.inputs.images), _batch_size(self.recipe, self.inputs)
        ):
            return self.plan_for(Course(list(train.course or [(0, steps)]), is_timed=bool(train.course)))
        seconds, steps = 60 * (train.minutes or 0) - elapsed, 1000
        for _ in range(3):  # the steps and the other work depend on each other, and soon settle
            plan = self.plan_for(Course([(0, steps)], is_timed=True))
            steps = budget.first_estimate(seconds, plan)
        return self.plan_for(Course([(0, steps)], is_timed=True))

    def plan_for(self, course: Course) -> Plan:
        recipe, inputs, resolver, steps = self.recipe, self.inputs, Resolver(self.recipe), course.steps
        for key, value in {"train.steps": steps, "train.epochs": None, "train.minutes": None}.items():
            resolver.set(key, value)
        model, size = architecture.model_spec(recipe, self.arch, self.frozen_blocks), self.preprocessing.size
        own = self.start and self.start.own
        start_flops = own.arch.forward_flops(own.size) if own else self.arch.forward_flops(size)
        batch_size = resolver.set("train.batch_size", _batch_size(recipe, inputs))
        basis = Basis(
            model, size, self.quarter_turns, len(inputs.images), batch_size, course, start_flops, self.at_home
        )
        method = _METHODS[recipe.method](resolver, basis)
        work = Workload(model, method, batch_size)
        check_shares(work)
        execution = plan_execution(resolver, work, inputs.hardware, steps)
        schedule = length.plan_schedule(resolver, course, batch_size, method.rate_scale())
        scored = images_scored(method.images_used(len(inputs.images)), inputs.labelled)
        evaluations = length.evaluations(recipe, work, steps, scored * self.arch.forward_flops(size))
        cadence = length.plan_cadence(resolver, work, execution, steps, evaluations)
        optimizer, workers = recipe.optimizer, inputs.decoding.workers
        decoding = replace(
            inputs.decoding,
            workers=inputs.hardware.automatic_workers() if workers is None else workers,
            range=None,
            full_decode=recipe.data.full_decode,
            tiling=tiling_of(recipe.data),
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
            origin=self.start.baseline.origin if self.start else {},
        )


def _batch_size(recipe: Recipe, inputs: Inputs) -> int:
    given = recipe.train.batch_size
    return automatic_batch(len(inputs.images), inputs.hardware) if given == "auto" else given


def _with_head_warmup(recipe: Recipe) -> Recipe:
    """A fresh head's first gradients would wreck trained weights. A 0 set beside model.init is followed."""
    key = "optimizer.head_warmup"
    is_chosen = recipe.given.get(key, -2) >= recipe.given.get("model.init", -1)
    if recipe.method != "dinov2" or is_chosen or recipe.optimizer.head_warmup not in (0, "0%"):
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
