#!/bin/sh -e
# Substitutes for each of the user's programs that an example names.
. "$HELPERS"
eval "$JOB_SCRIPT"
