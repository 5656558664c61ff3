"""`python -m tokroof`."""

from tokroof.cli.app import main

if __name__ == "__main__":
    main()
