"""`python -m hcq.compiler.prebuild` is another name for `python -m hcq.cli.prebuild`, which users' scripts rely on."""

from hcq.cli.prebuild import main

if __name__ == "__main__":
    main()
