from portable_fusions.cli import main

raise SystemExit(main())
