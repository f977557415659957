"""warmfs beside its peers on a simulated cloud link: python -m tools.bench"""
