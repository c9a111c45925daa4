import type { Bytes } from '../../redis/bytes';
import type { Connection } from '../../redis/connection';
import { escapeGlob } from '../../redis/keyspace';
import { type NewForm, Rollout } from '../rollout';

/** Whether a word of a name looks like an id. The first never counts as one. */
function isId(word: string, at: number): boolean {
  return at > 0 && /[\d@*]/.test(word);
}

/**
 * A name's *template*, as the words between its colons. Each word that looks like an id becomes *. If none does, the
 * last word becomes *. The first word always stays. So page:42:html gives page:*:html, and page:home gives page:*.
 */
function templateOf(name: string): string[] {
  const words = name.split(':');
  if (words.some(isId)) return words.map((word, at) => (isId(word, at) ? '*' : word));
  return words.length > 1 ? words.with(-1, '*') : words;
}

/** The rollout of one key by itself. It holds the verdict of a migration that names just this key. */
export function rolloutOfKey(connection: Connection, key: Bytes): Rollout {
  return new Rollout(connection, { name: key, structure: 'chunked string' });
}

/** A string has no declared prefix, so its siblings are the keys with names like its own, such as page:*. */
export function rolloutOfSiblings(connection: Connection, key: Bytes): Rollout {
  const { prefix } = connection;
  const template = templateOf(key.slice(prefix.length));
  if (template.length === 1) return rolloutOfKey(connection, key);
  const glob = template.map((word) => (word === '*' ? word : escapeGlob(word as Bytes))).join(':');
  return new Rollout(connection, {
    name: siblingsName(connection, key),
    structure: 'chunked string',
    search: {
      glob: (escapeGlob(prefix) + glob) as Bytes,
      includes: (other) => siblingsName(connection, other) === siblingsName(connection, key),
    },
  });
}

/** The template of a key's name, such as page:*, with the client's prefix. */
export function siblingsName({ prefix }: Connection, key: Bytes): Bytes {
  return (prefix + templateOf(key.slice(prefix.length)).join(':')) as Bytes;
}

/** The form to give a new string. A verdict on this very key overrides the one on its siblings. */
export async function formOfNewString(connection: Connection, key: Bytes): Promise<NewForm> {
  const isItsOwnTemplate = siblingsName(connection, key) === key;
  if (!isItsOwnTemplate) {
    const own = await rolloutOfKey(connection, key).storedVerdict();
    if (own === 'new' || own === 'string') return own;
  }
  return rolloutOfSiblings(connection, key).formToCreate();
}
