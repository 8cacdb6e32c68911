"""llama.cpp's converter, from the source folder that LLAMA_CPP names.

It brings a `gguf` package of its own, so it runs in another process. One serves all conversions, since importing it
takes seconds.
"""

import functools
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path


@functools.cache
def _process():
    command = [sys.executable, __file__, os.environ["LLAMA_CPP"]]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def convert(folder, file, *flags):
    """To float16, unless the flags say otherwise."""
    arguments = [folder, "--outfile", file, "--outtype", "f16", *flags]
    print(json.dumps(list(map(str, arguments))), file=_process().stdin, flush=True)
    failure = json.loads(_process().stdout.readline())
    assert failure is None, failure
    return file


def _serve(source):
    sys.path[0] = source
    answers, sys.stdout = sys.stdout, sys.stderr
    import convert_hf_to_gguf
    from conversion.base import ModelBase, TextModel

    # It knows byte-level tokenizers by a checksum, which no tiny one has, and expects a family's usual kind.
    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    prepare = TextModel.prepare_metadata

    def prepare_with_its_own_tokenizer(model, *arguments, **keywords):
        if "ByteLevel" in (Path(model.dir_model) / "tokenizer.json").read_text("utf-8"):
            model.set_vocab = model._set_vocab_gpt2
        prepare(model, *arguments, **keywords)

    TextModel.prepare_metadata = prepare_with_its_own_tokenizer
    # It needs some keys that transformers, through which it reads the config, now drops.
    load = ModelBase.load_hparams
    ModelBase.load_hparams = staticmethod(
        lambda folder, is_mistral_format: (
            json.loads((folder / "config.json").read_text()) | load(folder, is_mistral_format)
        )
    )
    for line in sys.stdin:
        sys.argv[1:], failure = json.loads(line), None
        try:
            convert_hf_to_gguf.main()
        except (Exception, SystemExit):
            failure = traceback.format_exc()
        print(json.dumps(failure), file=answers, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
