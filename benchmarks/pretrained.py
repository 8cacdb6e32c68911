"""distilgpt2 and SmolLM2-135M: plain against calibrated rounding to Q4_0, scored and timed as GGUF files."""

import parelm

from targets import arguments, at_most, finish, rows_of

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M")
FORMATS = {"format": "q4_0", "embedding_format": "q8_0"}


def main() -> None:
    args = arguments(__doc__, "pretrained")
    text = args.data / "wikitext-2-raw"
    verdicts = []
    for model in MODELS:
        stages = [
            {"name": kind, "model": model, "steps": 0, "methods": [{"kind": kind, **FORMATS}]}
            for kind in ("qat", "gptq")
        ]
        stages[0]["name"], stages[1]["methods"][0]["tokens"] = "plain", 8192
        recipe = {
            "data": {"context": 512},
            "stages": stages,
            "export": "gguf",
            "report": {"max_tokens": 4097},
        }
        out = args.out / model.rpartition("/")[2]
        rows = rows_of(
            parelm.train(recipe, args.overrides, data=text / "valid.txt", test=text / "test.txt", out=out)
        )
        ratio = rows["gptq"]["test"]["perplexity"] / rows["plain"]["test"]["perplexity"]
        verdicts.append(at_most(f"{model}: calibrated perplexity over plain", ratio, 1))
    finish(*verdicts)


if __name__ == "__main__":
    main()
