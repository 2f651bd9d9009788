from keepturn.cli import main

raise SystemExit(main())
