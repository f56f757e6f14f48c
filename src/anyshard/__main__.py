"""`python -m anyshard` is the `anyshard` command."""

from anyshard.cli import main

if __name__ == "__main__":
    main()
