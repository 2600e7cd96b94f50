"""How far the data supports the treatments that a tree prescribes."""
