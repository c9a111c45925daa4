import { StoredKey } from '../layout/stored-key';
import { STORING_ENTRIES } from '../protocol/entries';
import { entryOf, NO_FIELD } from '../protocol/field-ttls';
import type { LuaCommand } from '../protocol/lua';
import type { Arg } from '../redis/command';
import type { Collection } from './collection';
import { onFields } from './fields';
import { noteFieldTtls } from './life';
import { type Element, fieldOf } from './placement';

// Reads and writes the fields of a hash together with their TTLs, as entries: see protocol/entries.ts.

/** Arguments: pairs of a field and an entry.  Reply: 0. */
const STORE_ENTRIES: LuaCommand = {
  inLibrary: 'STOREENTRIES',
  lua: `${STORING_ENTRIES}
local function own(key, ...)
  local pairs = { ... }
  for at = 1, #pairs, 2 do storeEntry(key, pairs[at], pairs[at + 1]) end
  return 0
end`,
};

export function hasDeadline([, entry]: Element): boolean {
  return entry.startsWith('@');
}

/** Gives a page of the hash with entries in place of values. Fields that have gone since are left out. */
export async function withEntries(hash: Collection, page: Element[]): Promise<Element[]> {
  const fields = page.map(fieldOf);
  const entries: Element[] = [];
  const argsFor = (indexes: number[]): Arg[] => [
    'FIELDS',
    indexes.length,
    ...indexes.map((at) => fields[at]!),
  ];
  const onReply = (deadlines: number[], indexes: number[]): void => {
    for (const [at, index] of indexes.entries()) {
      const [field, value] = page[index]!;
      const deadline = Number(deadlines[at]);
      if (deadline !== NO_FIELD) entries.push([field, entryOf(value, deadline)]);
    }
  };
  await onFields(hash, { name: 'HPEXPIRETIME', effect: 'read' }, { fields, argsFor, onReply });
  return entries;
}

export async function addEntries(hash: Collection, entries: Element[]): Promise<void> {
  await onFields(
    hash,
    { name: STORE_ENTRIES, effect: 'grow' },
    {
      fields: entries.map(fieldOf),
      values: entries.map(([, entry]) => entry),
      argsFor: (indexes) => indexes.flatMap((at) => entries[at]!),
      onReply: () => undefined,
    },
  );
  await noteFieldTtls(new StoredKey(hash.connection, hash.name));
}
