"""Builds a Dockerfile with no engine. The Dockerfile, its context and each layer are hostile.

api         `build_image`: its arguments, and the options of each step's sandbox
dockerfile  the text, as instructions and stages
words       quotes and variables
stages      what each instruction does to a stage
settings    those that only change the image's configuration
copying     COPY, ADD and WORKDIR, which the host does in memory
running     RUN, which is a sandbox
mounts      its --mount
steps       the cache of steps, and the layers that they make
files       paths in a context or a stage, whose links lead nowhere else
context     the folder that is built
ignore      .dockerignore
"""
