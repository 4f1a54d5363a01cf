"""From a rank's start to its first step: finding, loading, sizing and warming up models."""
