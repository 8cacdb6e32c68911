"""What each worker process of `--processes N` runs."""

import sys

from parelm.core.allocator import reuse_memory


def main() -> None:
    reuse_memory()
    from parelm.core.errors import RunError, UserError
    from parelm.runner.run import train_stages
    from parelm.training.distributed.launching import join_local_group

    try:
        with join_local_group() as group:
            train_stages(None, group)
    except (UserError, RunError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
