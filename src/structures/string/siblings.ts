import type { Bytes } from '../../redis/bytes';
import type { Connection } from '../../redis/connection';
import { escapeGlob } from '../../redis/keyspace';
import { type NewForm, Rollout } from '../rollout';

/** The parts of a name, with * for those that look like an id, or else for the last. The first always stays. */
function templateOf(name: string): string[] {
  const parts = name.split(':');
  const isId = (part: string, at: number): boolean => at > 0 && /[\d@*]/.test(part);
  const hasId = parts.some(isId);
  return parts.map((part, at) => ((hasId ? isId(part, at) : at > 0 && at === parts.length - 1) ? '*' : part));
}

/** For the verdict of a migration that names this one key. */
export function rolloutOfKey(connection: Connection, key: Bytes): Rollout {
  return new Rollout(connection, { name: key, structure: 'chunked string' });
}

/** A string has no declared prefix, so its siblings are the keys with names like its own, such as page:*. */
export function rolloutOfSiblings(connection: Connection, key: Bytes): Rollout {
  const { prefix } = connection;
  const template = templateOf(key.slice(prefix.length));
  if (template.length === 1) return rolloutOfKey(connection, key);
  const glob = template.map((part) => (part === '*' ? part : escapeGlob(part as Bytes))).join(':');
  return new Rollout(connection, {
    name: siblingsName(connection, key),
    structure: 'chunked string',
    search: {
      glob: (escapeGlob(prefix) + glob) as Bytes,
      includes: (other) => siblingsName(connection, other) === siblingsName(connection, key),
    },
  });
}

export function siblingsName({ prefix }: Connection, key: Bytes): Bytes {
  return (prefix + templateOf(key.slice(prefix.length)).join(':')) as Bytes;
}

export async function formOfNewString(connection: Connection, key: Bytes): Promise<NewForm> {
  const own =
    siblingsName(connection, key) === key ? undefined : await rolloutOfKey(connection, key).storedVerdict();
  return own === 'new' || own === 'string' ? own : rolloutOfSiblings(connection, key).formToCreate();
}
