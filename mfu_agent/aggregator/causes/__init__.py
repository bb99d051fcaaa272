"""Works out how much of a run's time each cause takes. Detectors turn that into findings."""
