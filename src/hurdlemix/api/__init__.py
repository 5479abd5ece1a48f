"""The public interface: models, fits, and operations on several fits."""
