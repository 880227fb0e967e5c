"""The errors that this package raises."""


class LabelShiftError(ValueError):
    """Bad input or a state that a retry cannot mend. The message names the cause and the fix."""


class ConfigurationError(LabelShiftError):
    """An argument is invalid, or clashes with another."""


class DataError(LabelShiftError):
    """Data, labels or predictions cannot be read or used."""


class NoFilesError(DataError):
    """A path names no file, perhaps because none has arrived yet."""


class InseparableClassesError(LabelShiftError):
    """The model's predictions cannot tell the classes apart, so no mix can be estimated."""


class ModelError(LabelShiftError):
    """The model cannot be loaded, measured or corrected."""


class TrackingError(LabelShiftError):
    """MLflow refused a request, or what it holds is missing, damaged or too new."""


class CredentialsError(TrackingError):
    """MLflow wants credentials, or refused those that it was given."""


class TrackingUnavailableError(ConnectionError):
    """MLflow could not be reached or failed for now. A retry may succeed."""


class SecretsUnavailableError(ConnectionError):
    """A connection could not be looked up. A retry may succeed."""
