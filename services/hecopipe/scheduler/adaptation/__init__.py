"""How many bits each flow gets. Pure: the guard sets floors, and the policy spends what the links
can spare above them. docs/adaptation.md has the reasoning."""
