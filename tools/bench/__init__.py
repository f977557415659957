"""warmfs beside s3fs on a simulated cloud link: python -m tools.bench"""
