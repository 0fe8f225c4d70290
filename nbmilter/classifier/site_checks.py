"""The named checks that need the site's domains, users or correspondents.

`filtering/impersonation.py` runs them, because they depend on the settings and on stored state.
"""

from nbmilter.classifier.sender import FLAG_POINTS, NamedCheck

OWN_DOMAIN_FORGED = NamedCheck(
    "OWN_DOMAIN_FORGED", FLAG_POINTS, "the site's domain, from outside without authentication"
)
LOOKALIKE_DOMAIN = NamedCheck(
    "LOOKALIKE_DOMAIN", FLAG_POINTS, "the From domain resembles the site's or a correspondent's"
)
LOCAL_NAME_FORGED = NamedCheck(
    "LOCAL_NAME_FORGED", FLAG_POINTS, "a local user's display name with an outside address"
)
