"""The transfer tasks, which score a backbone: `virtex transfer`, and one module for each method."""
