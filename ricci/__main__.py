import sys

from ricci.cli import main

sys.exit(main())
