"""Operations on quarantined mail: release, digests and retention."""
