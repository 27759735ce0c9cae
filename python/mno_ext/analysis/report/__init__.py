"""A run's page, and the baselines that it sets the model beside."""
