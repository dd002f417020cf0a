"""Every recipe key, with its type, default and meaning. Defaults follow the DINOv2 paper."""

from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from dinocli.errors import UserError
from dinocli.training.recipe import values as v

Shape = Literal["cosine", "linear"]
COMMAND_LINE = 10**6  # the layer above every recipe file


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, use_attribute_docstrings=True)


class Data(Section):
    train: v.Sources = ()
    """The images to train on. `--data` replaces it."""
    eval: v.MaybeSource = None
    """Labelled images, scored by k-NN through the run. `--eval-data` replaces it."""
    examples: v.MaybeSource = None
    """For `refine`: labelled images to learn classes from. `--examples` replaces it."""
    use_every_label: v.Flag = False
    """Hold no example out of training. `predict` then needs others to state its accuracy."""
    path_column: v.MaybeColumn = None
    """The column of images in each table. Null looks for the usual names, as do the next three."""
    label_column: v.MaybeColumn = None
    """The column of labels in `data.eval` and `data.examples`."""
    split_column: v.MaybeColumn = None
    """The column of splits in each table."""
    group_column: v.MaybeColumn = None
    """The column of groups in those two."""
    fps: v.MaybePositive = None
    """Frames to take from each second of video. Null is one."""
    channels: v.Small = 3
    """Bands in each file. 3 is an ordinary picture, 1 is grey, and more needs TIFFs."""
    bands: v.Bands = None
    """The bands to use. Null is all."""
    rgb_bands: v.RgbBands = None
    """The bands that take the red, green and blue filters of `model.init`. The others start at zero."""
    range: v.PixelRange = None
    """The values that mean black and white. Null suits the images; auto stretches each band."""
    deep_only: v.Flag = False
    """The range is only for files of more than 8 bits. A run sets this when it chooses the range."""
    mean: v.Means = (0.485, 0.456, 0.406)
    """Subtracted from each band, on a scale of 0 to 1. For bands other than RGB the default is auto."""
    std: v.Deviations = (0.229, 0.224, 0.225)
    """Divides each band after that. For bands other than RGB the default is auto."""
    fit: Literal["crop", "squash"] = "squash"
    """How the trained model takes an image when it embeds: all of it, or with `crop` its centre."""
    full_decode: v.Flag = False
    """Decode large JPEGs whole, even where a reduced scale holds all that the crops need."""
    tile: v.MaybeSmall = None
    """Cut each file into tiles with this side in pixels. Null takes files whole."""
    tile_overlap: v.MaybeNatural = None
    """Pixels that neighbouring tiles share. Null is none, or a quarter of a tile for masks and maps."""
    tile_scale: v.Reduction = 1
    """The resolution to cut at. At 0.25 a tile covers four times its side."""
    tile_mpp: v.MaybePositive = None
    """Microns per pixel at which slides are cut, before `data.tile_scale`. Null is the coarser slides'."""
    min_tissue: v.Share = 0
    """Leave out tiles with a smaller share of tissue or data."""
    keep_blank: v.Flag = False
    """Train on tiles of bare glass or no data too."""


class Model(Section):
    init: v.MaybeModel = None
    """Trained weights to start from. They decide the architecture, and the defaults of `data`."""
    shrink_position_table: v.Flag = False
    """For crops below those weights' own size, start from a smoothly shrunk position table."""
    frozen_blocks: v.AutoFew = 0
    """The lowest blocks, fixed with the embeddings. Auto is a third, half in `refine`, or 0 for new bands."""
    arch: v.Arch = "small"
    """Gives the sizes that are left on auto. Auto suits the run's length. timm's are for `distill`."""
    width: v.AutoSmall = "auto"
    """Numbers in a token."""
    depth: v.AutoSmall = "auto"
    """Transformer blocks."""
    heads: v.AutoSmall = "auto"
    """Attention heads. They must divide the width."""
    patch_size: v.AutoSmall = 14
    """Pixels along a patch's side. It must divide the crop sizes. Auto is 8, or 16 above 128 px."""
    stem: v.Few = 0
    """Channels in the first of the convolutions that come before the patches. 0 is none."""
    attention_init: Literal["random", "mimetic"] = "random"
    """Mimetic attention starts out looking at tokens that are like its own."""
    positions: Literal["table", "rotary"] = "table"
    """A learned table as in DINOv2, or DINOv3's rotary positions, with no bias on the keys."""
    registers: v.Few = 0
    """Register tokens."""
    ffn: Literal["auto", "mlp", "swiglu"] = "auto"
    """The feed-forward layer. Auto is SwiGLU for giant."""
    layerscale: v.MaybePositive = 1e-5
    """LayerScale's first value, or null for none. A run of a few hundred steps wants 1."""
    norm_eps: v.Positive = 1e-6
    """LayerNorm's ε."""
    drop_path: v.BelowOne = 0.1
    """Stochastic depth: the share of the student's branches that is dropped."""
    drop_path_shape: Literal["uniform", "rising"] = "uniform"
    """The same share in every block, or rising from 0 with depth."""


class GlobalCrops(Section):
    size: v.AutoSmall = 224
    """Pixels along a side, and the trained model's own size. Auto suits the images and the length."""
    scale: v.Areas = (0.32, 1.0)
    """The share of the image's area."""
    blur: v.ShareEach = (1.0, 0.1)
    """Probability of a Gaussian blur."""
    solarize: v.ShareEach = (0.0, 0.2)
    """Probability of inverting the values from one half up."""


class LocalCrops(Section):
    count: v.Few = 8
    """Local crops of each image."""
    size: v.AutoSmall = "auto"
    """Pixels along a side. Auto is 3/7 of the global size, rounded up to whole patches."""
    scale: v.Areas = (0.05, 0.32)
    """The share of the image's area."""
    blur: v.Share = 0.5
    """Probability of a Gaussian blur."""


class Jitter(Section):
    probability: v.Share = 0.8
    """Probability of the four changes below, made in random order."""
    brightness: v.Share = 0.4
    """The factor is drawn from 1 ± this."""
    contrast: v.Share = 0.4
    """The factor is drawn from 1 ± this."""
    saturation: v.Share = 0.2
    """The factor is drawn from 1 ± this."""
    hue: v.HalfTurn = 0.1
    """The largest shift, in turns of the colour wheel."""


class Crops(Section):
    global_: GlobalCrops = Field(default=GlobalCrops(), alias="global")
    local: LocalCrops = LocalCrops()
    aspect: v.Span = (0.75, 4 / 3)
    """A crop's width over its height, log-uniform."""
    follow_shape: v.Flag = False
    """Multiply that by the image's own width over its height, as suits `data.fit: squash`."""
    upright: v.Share = 0
    """The share of images whose crops are not flipped, turned or tilted, whatever the next keys say."""
    horizontal_flip: v.Share = 0.5
    """Probability of a mirror image."""
    vertical_flip: v.Share = 0.0
    """Probability of a flip from top to bottom."""
    quarter_turns: v.AutoFlag = False
    """Turn each crop by 0, 90, 180 or 270 degrees. Auto does so where `model.init` sees no "up"."""
    rotation: v.AutoAngle = 0.0
    """Tilt each crop by up to this, either way. Auto is 45 with quarter turns, so any angle; else 0."""
    jitter: Jitter = Jitter()
    greyscale: v.Share = 0.2
    """Probability of removing the colour."""
    blur_sigma: v.AutoSpan = "auto"
    """The blur's σ in pixels. Auto is 0.1 to 2 at a global size of 224, and in proportion elsewhere."""


class Masks(Section):
    probability: v.Share = 0.5
    """The share of global crops that the student sees masked."""
    ratio: v.Areas = (0.1, 0.5)
    """The share of such a crop's patches that is masked."""


class Head(Section):
    prototypes: v.AutoCount = "auto"
    """K. Auto is the power of two nearest an eighth of the images, from 1,024 to 65,536."""
    width: v.Small = 2048
    """Width of the hidden layers."""
    bottleneck: v.Small = 256
    """Width of the vector that meets the prototypes."""
    gain: Literal["scalar", "per_prototype", "fixed"] = "scalar"
    """What multiplies the cosines: one learned number, one for each prototype, or 1."""
    patch_prototypes: v.MaybeCount = None
    """K of a separate head for patches. Null shares the CLS head."""
    reuse: v.Flag = False
    """Take the heads, and the keys above, from the run that `model.init` belongs to."""


class Temperature(Section):
    start: v.Positive = 0.04
    """The first value."""
    end: v.Positive = 0.07
    """The last value."""
    over: v.Duration = "30%"
    """How long the change takes."""
    shape: Shape = "linear"
    """The curve between the two."""


class Momentum(Section):
    start: v.AutoShare = 0.992
    """The first value. Auto is 1 − 15/steps, from 0.85 to 0.996."""
    end: v.AutoShare = 1.0
    """The last value. Auto is the first."""
    over: v.Duration = "100%"
    """How long the change takes."""
    shape: Shape = "cosine"
    """The curve between the two."""


class WeightDecay(Section):
    start: v.NonNegative = 0.04
    """The first value. Biases, norms and LayerScale do not decay."""
    end: v.NonNegative = 0.4
    """The last value."""
    over: v.Duration = "100%"
    """How long the change takes."""
    shape: Shape = "cosine"
    """The curve between the two."""


class Rate(Section):
    peak: v.AutoRate = "auto"
    """The rate after the warm-up. A bare number for `optimizer.lr` sets this alone."""
    rule: Literal["dinov2", "dino", "adapt", "refine", "distill", "scratch"] = "dinov2"
    """What auto means: 0.004·√(batch/1024), 0.0005·batch/256, or as the recipe of that name describes."""
    start: v.NonNegative = 0.0
    """Where the warm-up starts."""
    end: v.NonNegative = 1e-6
    """The rate at the last step."""
    warmup: v.Duration = "10%"
    """How long the linear rise takes."""
    shape: Shape = "cosine"
    """The curve from the peak to the end."""


class Student(Section):
    temperature: v.Positive = 0.1
    """Divides the student's logits."""


class Teacher(Section):
    temperature: Temperature = Temperature()
    momentum: Momentum = Momentum()
    balance: Literal["centering", "sinkhorn", "none"] = "centering"
    """What keeps the teacher from settling on one prototype."""
    center_momentum: v.Share = 0.9
    """The share of the old centre that each step keeps."""


class Loss(Section):
    dino: v.NonNegative = 1.0
    """Weight of the loss on CLS tokens."""
    ibot: v.NonNegative = 1.0
    """Weight of the loss on masked patches. 0 also turns the masks off."""
    koleo: v.NonNegative = 0.1
    """Weight of the term that spreads the features."""
    koleo_group: v.Count = 16
    """KoLeo looks for neighbours within consecutive groups of this many images."""


class Refine(Section):
    images: v.AutoCount = "auto"
    """How many of the images are used. Auto is as many as the run can pass over six times."""
    bank_size: v.MaybeCount = None
    """The most images in one round. With more, each round takes the next so many. Null is all of them."""
    readout: Literal["plain", "rich", "auto"] = "plain"
    """Rich adds the patches' centre and extremes, a hard view and whitening. Auto is plain with examples."""
    small_size: v.MaybeAutoSmall = None
    """The side of the crops in most steps. Auto is half the model's in a short run. Null is the model's."""
    full_size_every: v.Small = 8
    """One step in so many is at `crops.global.size` all the same."""
    whole_view: v.Flag = False
    """In the first round, each whole image at the starting model's size is one more view."""
    rounds: v.AutoSmall = "auto"
    """How often the readout is solved. Auto is as often as the length allows."""
    components: v.Small = 800
    """Principal components that the readout chooses from."""
    directions: v.Small = 128
    """Directions in the readout."""
    ridge: v.Positive = 0.3
    """Added to the covariance between views, as a share of its mean eigenvalue."""
    keep: v.AutoShare = "auto"
    """The starting model's own share of the targets. Auto is 0.3, or more if it knows such images well."""
    anchor: v.NonNegative = 0
    """Weight of the loss that holds each patch token to the starting model's, for masks and anomalies."""
    anchor_middle: v.AutoFlag = False
    """That loss also holds the patches at three quarters of the depth. Auto is off with examples."""
    temperature: v.Positive = 0.1
    """Divides the cosines with the bank, for the target and the student alike."""
    centre_on: v.MaybeCount = 256
    """At the end, the mean feature of so many images is moved to zero. Null leaves it."""
    student_scale: v.Areas = (0.4, 1.0)
    """The share of the image's area in the student's crop."""
    student_jitter: v.Share = 0.5
    """The student's colour jitter, as a share of `crops.jitter`."""
    example_share: v.BelowOne = 0.375
    """Examples are repeated until they fill this share of the batches."""
    class_weight: v.Positive = 5.0
    """Weight of the loss on the examples' classes and on the surer guesses."""
    bank_weight: v.Positive = 0.2
    """With examples, the weight of the loss on the bank, whose neighbours may be of other classes."""


class Distill(Section):
    teacher: v.MaybeModel = None
    """The frozen model that the student learns from. `--teacher` replaces it."""
    images: v.AutoCount = "auto"
    """How many of the images are used. Auto is as many as a fifth of the run can embed, up to 16,384."""
    temperature: v.Positive = 0.1
    """Divides the cosines with the bank, for the teacher and the student alike."""
    centre_on: v.MaybeCount = 256
    """At the end, the mean feature of so many images is moved to zero. Null leaves it."""


class CodingRate(Section):
    weight: v.Positive = 1.0
    """Weight of the term that spreads the images, beside 1 for the term that aligns their views."""
    cls_weight: v.NonNegative = 0.2
    """Weight of the same term on the CLS tokens, before the head."""
    epsilon: v.Positive = 0.5
    """The distance below which two vectors count as one."""
    head_width: v.Small = 512
    """Width of the head's hidden layer."""
    dimensions: v.Small = 128
    """Numbers in the head's output."""


class Optimizer(Section):
    muon: v.AutoFlag = False
    """Step the blocks' and the stem's matrices by Muon, and the rest by AdamW. Auto is off with examples."""
    lr: Rate = Rate()
    weight_decay: WeightDecay = WeightDecay()
    layer_decay: v.Share = 0.9
    """Each block's rate is this share of the rate of the block above it."""
    patch_embed_lr_scale: v.NonNegative = 0.2
    """A further factor on the patch projection's rate."""
    head_warmup: v.AutoDuration = 0
    """How long the backbone is frozen while a fresh head learns. Auto is 15%, and at most 500 steps."""
    head_lr: v.NonNegative = 1e-3
    """The head's rate during that time. The schedule of `optimizer.lr` starts afterwards."""
    freeze_prototypes: v.Duration = "1%"
    """How long the prototypes and gain stay still."""
    betas: v.Betas = (0.9, 0.999)
    """AdamW's β."""
    clip: v.MaybePositive = 3.0
    """The largest gradient norm, or null for no clipping."""
    clip_by: Literal["part", "tensor"] = "part"
    """Clip the backbone and each head separately, or every tensor."""


class Train(Section):
    epochs: v.MaybePositive = 100.0
    """The length in passes over the images. Of epochs, steps and minutes, the last one set wins."""
    steps: v.MaybeCount = None
    """The length in optimiser steps."""
    minutes: v.MaybePositive = None
    """The length by the clock, with start-up and evaluations."""
    course: v.CourseEntries = ()
    """Written by a run in minutes: the length that it expected from each step on. It repeats that run."""
    batch_size: v.AutoCount = 256
    """Images in an optimiser step. Auto suits the method, the device and the number of images."""
    micro_batch_size: v.AutoCount = "auto"
    """Full-size images that go through the model together. It changes memory, speed and rounding only."""
    seed: v.Seed = 0
    """Decides the first weights, the order of images and every augmentation."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Auto is bf16 where the hardware has it, fp16 on older CUDA cards, and otherwise fp32."""
    threads: v.AutoSmall = "auto"
    """CPU threads for the model. Auto is torch's choice, one for each core."""
    compile: v.AutoFlag = "auto"
    """Compile the blocks. Auto does so on CUDA, for runs of about 10 minutes or more."""
    parallel: Literal["ddp", "fsdp"] = "ddp"
    """With several ranks: a whole model on each, or the blocks sharded over them for ViT-L and ViT-g."""
    activation_checkpointing: v.Flag = False
    """Recompute each block in the backward pass: far less memory for about a quarter more work."""
    log_every: v.AutoCount = "auto"
    """Steps between rows of metrics.jsonl."""
    eval_every: v.AutoCount = "auto"
    """Steps between evaluations. Auto allows up to 10, within about a tenth of the run's work."""
    checkpoint_every: v.AutoCount = "auto"
    """Steps between checkpoints. Every evaluation saves one too."""
    keep_every: v.MaybeCount = None
    """Steps between snapshots of the weights, which stay in `snapshots/`."""


class Eval(Section):
    k: v.MaybeCount = None
    """Neighbours that vote. Null is 20, or fewer where the nearest is of a smaller class."""
    max_images: v.MaybeCount = None
    """Score a fixed random sample of at most this many references, and as many queries."""
    task: Literal["classes", "numbers", None] = None
    """How the labels are scored. Null takes varied decimals as numbers, and any other labels as classes."""
    pixels: v.Flag = False
    """Score the raw pixels too, at 32 px or the model's size if that is less."""


class Recipe(Section):
    description: v.Text = ""
    """One line for `dino recipes`."""
    method: Literal["dinov2", "refine", "distill", "coding_rate"] = "dinov2"
    """Only `dinov2` reads `masks`, `head`, `student`, `teacher` and `loss`. The others have their own."""
    data: Data = Data()
    model: Model = Model()
    crops: Crops = Crops()
    masks: Masks = Masks()
    head: Head = Head()
    student: Student = Student()
    teacher: Teacher = Teacher()
    loss: Loss = Loss()
    refine: Refine = Refine()
    distill: Distill = Distill()
    coding_rate: CodingRate = CodingRate()
    optimizer: Optimizer = Optimizer()
    train: Train = Train()
    eval: Eval = Eval()

    _given: Mapping[str, int] = PrivateAttr(default_factory=dict)

    @property
    def given(self) -> Mapping[str, int]:
        """The keys that were written, each with its layer: a recipe lies above the one that it extends."""
        return self._given


class Conflict(UserError):
    def __init__(self, message: str, *keys: str) -> None:
        super().__init__(message)
        self.keys = keys
