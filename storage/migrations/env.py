"""Alembic runs this file for each command."""

from alembic import context

if __name__ == "env_py":  # Alembic's name for it; a plain import has no migration to run
    context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
    context.run_migrations()
