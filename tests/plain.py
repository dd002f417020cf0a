"""The method written as plainly as possible: the judge of the tuned step, and the benchmarks' baseline.

The whole batch goes through at once, every token and branch is computed, logits are whole matrices, and
autograd finds the gradients. It borrows the networks' parameters, and none of their forward code.
"""

import copy

import torch
import torch.nn.functional as F

from dinocli.data.loader import Stream, generator
from dinocli.model.backbone import draw_scales
from dinocli.training.augment import Augmenter
from dinocli.training.optimizer import param_group
from dinocli.training.recipe.schedules import in_steps


def tokens(backbone, pixels, masks=None, scales=None):
    arch = backbone.arch
    x = backbone.patch_embed.proj(pixels)
    grid = x.shape[2:]
    x = x.flatten(2).transpose(1, 2)
    if masks is not None:
        x = torch.where(masks[..., None], backbone.mask_token, x)
    table = backbone.pos_embed[:, 1:].unflatten(1, (arch.grid, arch.grid)).permute(0, 3, 1, 2)
    table = F.interpolate(table, grid, mode="bicubic", align_corners=False, antialias=arch.registers > 0)
    table = torch.cat([backbone.pos_embed[:, :1], table.flatten(2).transpose(1, 2)], 1)
    x = torch.cat([backbone.cls_token.expand(len(x), -1, -1), x], 1) + table
    if arch.registers:
        x = torch.cat([x[:, :1], backbone.register_tokens.expand(len(x), -1, -1), x[:, 1:]], 1)

    def add(x, branch, layerscale, number):
        branch = branch * layerscale.gamma if arch.layerscale else branch
        return x + (branch if scales is None else branch * scales[:, number, None, None])

    for index, block in enumerate(backbone.blocks):
        q, k, v = block.attn.qkv(block.norm1(x)).unflatten(-1, (3, arch.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = add(x, block.attn.proj(mixed), block.ls1, 2 * index)
        if arch.ffn == "mlp":
            fed = block.mlp.fc2(F.gelu(block.mlp.fc1(block.norm2(x))))
        else:
            a, b = block.mlp.w12(block.norm2(x)).chunk(2, -1)
            fed = block.mlp.w3(F.silu(a) * b)
        x = add(x, fed, block.ls2, 2 * index + 1)
    x = backbone.norm(x)
    return x[:, 0], x[:, arch.prefix :]


def head_of(network, kind):
    return network.heads[kind if kind in network.heads else "cls"]


def logits(head, x):
    return (F.normalize(head.mlp(x), dim=-1) @ (F.normalize(head.prototypes, dim=-1) * head.gain).T).float()


def sinkhorn(scores):
    q = (scores - scores.amax(0)).exp()
    for _ in range(3):
        q = q / q.sum(0, keepdim=True)
        q = q / q.sum(1, keepdim=True)
    return q


def cross_entropy(target, student_logits, temperature):
    return -(target * (student_logits / temperature).log_softmax(-1)).sum(-1)


def koleo(cls, group):
    total = 0
    for points in F.normalize(cls, dim=-1).split(group):
        if len(points) > 1:
            distances = (points[:, None] - points[None]).detach().norm(dim=-1).fill_diagonal_(torch.inf)
            total = total - ((points - points[distances.argmin(1)]).norm(dim=-1) + 1e-8).log().sum()
    return total / len(cls)


class PlainLearner:
    def __init__(self, plan):
        recipe, network, hardware = plan.recipe, plan.first_network(), plan.hardware
        self.plan, self.recipe, self.hardware = plan, recipe, hardware
        self.student = network.to(hardware.device)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.centers = {
            kind: torch.zeros(len(head_of(network, kind).prototypes), device=hardware.device)
            for kind in ("cls", "patch")
        }
        self.augment = Augmenter(plan.preprocessing, plan.execution)
        groups = {}
        for name, parameter in self.student.named_parameters():
            groups.setdefault(param_group(name, network, plan), []).append(parameter)
        self.optimizer = torch.optim.AdamW(
            [{"params": members, "how": how} for how, members in groups.items()], betas=recipe.optimizer.betas
        )

    def state(self):
        centers = {f"center.{kind}": center for kind, center in self.centers.items()}
        return (
            self.student.state_dict(prefix="student.") | self.teacher.state_dict(prefix="teacher.") | centers
        )

    def target(self, kind, teacher_logits, temperature):
        settings = self.recipe.teacher
        if len(teacher_logits) == 0:
            return teacher_logits
        if settings.balance == "sinkhorn":
            return sinkhorn(teacher_logits / temperature)
        target = ((teacher_logits - self.centers[kind]) / temperature).softmax(-1)
        if settings.balance == "centering":
            kept = settings.center_momentum
            self.centers[kind] = kept * self.centers[kind] + (1 - kept) * teacher_logits.mean(0)
        return target

    def losses(self, batch):
        recipe, student, teacher, device = self.recipe, self.student, self.teacher, self.hardware.device
        images, local_count, views = len(batch), recipe.crops.local.count, batch.views
        inverse_temperature = self.plan.method.scheduled(batch.step)["teacher_temperature"]
        rng = generator(recipe.train.seed, Stream.DROPS, batch.step)

        def scales(crops):
            drawn = draw_scales(rng, self.plan.model.drop_rates, images, crops)
            return torch.from_numpy(drawn).flatten(0, 1).to(device)

        large = self.augment(batch.pixels, views["global"].spec, batch.crops("global"))
        masks = torch.zeros(len(large), (large.shape[-1] // recipe.model.patch_size) ** 2, dtype=torch.bool)
        masks = (torch.from_numpy(views["global"].masks).flatten(0, 1) if recipe.loss.ibot else masks).to(
            device
        )
        with self.hardware.autocast():
            teacher_cls, teacher_patches = tokens(teacher.backbone, large)
            teacher_cls = logits(head_of(teacher, "cls"), teacher_cls)
            teacher_patches = logits(head_of(teacher, "patch"), teacher_patches[masks])
            cls, patches = tokens(student.backbone, large, masks if recipe.loss.ibot else None, scales(2))
            crops = cls = cls.unflatten(0, (images, 2))
            if local_count:
                small, _ = tokens(
                    student.backbone,
                    self.augment(batch.pixels, views["local"].spec, batch.crops("local")),
                    None,
                    scales(local_count),
                )
                crops = torch.cat([cls, small.unflatten(0, (images, local_count))], 1)
            crops, patches = (
                logits(head_of(student, "cls"), crops),
                logits(head_of(student, "patch"), patches[masks]),
            )

        cls_targets = self.target("cls", teacher_cls, inverse_temperature).unflatten(0, (images, 2)).unbind(1)
        patch_targets = self.target("patch", teacher_patches, inverse_temperature)
        temperature = recipe.student.temperature
        pairs = [
            cross_entropy(target, crop, temperature).mean()
            for j, crop in enumerate(crops.unbind(1))
            for i, target in enumerate(cls_targets)
            if i != j
        ]
        per_patch = (
            cross_entropy(patch_targets, patches, temperature)
            / masks.sum(1, keepdim=True).expand_as(masks)[masks]
        )
        return {
            "dino": torch.stack(pairs).mean(),
            "ibot": per_patch.sum() / len(masks),
            "koleo": sum(koleo(crop, recipe.loss.koleo_group) for crop in cls.unbind(1)),
        }

    def gradients(self, batch):
        self.optimizer.zero_grad()
        terms = self.losses(batch)
        total = sum(
            getattr(self.recipe.loss, name) * term
            for name, term in terms.items()
            if getattr(self.recipe.loss, name)
        )
        total.backward()
        return total.item()

    def step(self, batch):
        loss, schedule, settings = self.gradients(batch), self.plan.schedule, self.recipe.optimizer
        momentum = self.plan.method.scheduled(batch.step)["momentum"]
        parts = [list(part.parameters()) for part in (self.student.backbone, *self.student.heads.values())]
        for clipped in parts if settings.clip_by == "part" else self.student.parameters():
            torch.nn.utils.clip_grad_norm_(clipped, settings.clip)
        for group in self.optimizer.param_groups:
            how = group["how"]
            group["lr"] = (
                how.lr_scale
                * schedule.lr(batch.step)
                * (batch.step >= in_steps(how.held_for, self.plan.steps))
            )
            group["weight_decay"] = schedule.weight_decay.at(batch.step) * how.decays
        self.optimizer.step()
        with torch.no_grad():
            for teacher, student in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
                teacher.mul_(momentum).add_(student, alpha=1 - momentum)
        return {"loss": loss}
