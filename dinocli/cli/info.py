from dinocli.cli import flags
from dinocli.cli.console import facts_table, out, print_json
from dinocli.errors import millions


def info(
    model: flags.ModelArgument,
    as_json: flags.Json = False,
) -> None:
    """Show a model's architecture, preprocessing and verdict."""
    from dinocli.errors import shown
    from dinocli.model.vit.transformer import Architecture
    from dinocli.weights.loading import load_model
    from dinocli.weights.model import describe, fingerprint

    loaded = load_model(model)
    parameters = sum(tensor.numel() for tensor in loaded.parameters())
    if as_json:
        print_json(
            {
                "model": model,
                "file": loaded.source,
                "parameters": parameters,
                "weights": fingerprint(loaded),
                **describe(loaded),
            }
        )
        return
    arch, inputs, details = loaded.arch, loaded.preprocessing, ""
    if isinstance(arch, Architecture):
        details = f"{'with' if arch.layerscale else 'no'} LayerScale, ε {arch.norm_eps:g}"
        details += "" if arch.rotary_base else f", position table {arch.grid} × {arch.grid}"
    facts: dict[str, object] = {
        "File": loaded.source,
        "Step": loaded.step is not None and f"{loaded.step:,}",
        "Verdict": loaded.verdict and loaded.verdict["text"],
        "Backbone": arch.describe(),
        "Details": details,
        "Parameters": millions(parameters),
        "Input": f"{loaded.size} px, mean {shown(loaded.mean)}, std {shown(loaded.std)}",
        "Resizing": f"{inputs.fit}, {inputs.resample}, from {inputs.resized_side(loaded.size)} px",
        "Origin": ", ".join(f"{key} {value}" for key, value in loaded.origin.items()),
        "Trained on": loaded.preprocessing.tiles_in_words(),
        "Before that": loaded.preprocessing.steps_before_normalising(),
        "Fingerprint": fingerprint(loaded),
    }
    out.print(facts_table(facts))
