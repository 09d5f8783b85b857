"""What the pages of a profile share: findings, quantities, and the choice of layers to show."""
