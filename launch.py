"""Runs an experiment: python launch.py --gin_file=gin/digits.gin"""

from controller.cli.main import main

if __name__ == "__main__":
    main()
