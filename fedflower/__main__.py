from fedflower.cli import main

main()
