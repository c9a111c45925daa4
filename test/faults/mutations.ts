// Child processes import this first. With MUTATION set, it breaks one rule in the protocol's Lua.
import scriptModule = require('../../src/redis/script'); // eslint-disable-line @typescript-eslint/no-require-imports

export const MUTATIONS: Record<string, [rule: string, broken: string]> = {
  'a write does not mark its field as touched': ["redis.call('SADD', touched, unpack(fields))", ''],
  'a write does not settle its field first': ['    if isNew then', '    if isNew and isReverting then'],
  'a frozen shard gets no fence': ["    redis.call('SET', data, FENCE)", ''],
  'an abort forgets deletions': [
    "if answers[i] == '-' then redis.call(REMOVE, data, field) else",
    "if answers[i] ~= '-' then",
  ],
};

/** Rules of shards that are together. */
export const LIBRARY_MUTATIONS: Record<string, [rule: string, broken: string]> = {
  'a call does not look for its field in the source': ['if not answer or answer == 0 then', 'if true then'],
  'a transaction leaves out a command': [
    'pcall(commands[words[1]], words)',
    'pcall(#list == 2 and at == 2 and type or commands[words[1]], words)',
  ],
};

/** Each with the fault that shows it, at rest on a cluster. */
export const LIFE_MUTATIONS: Record<string, [rule: string, broken: string, fault: string]> = {
  'a deletion leaves the shards open': [
    'if forwardedTo(KEYS[1]) then return end',
    'do return end',
    'a client deletes the key',
  ],
  'a rename leaves the elements behind': [
    "redis.call('RENAME', holder, KEYS[4])",
    '',
    'a client renames the key',
  ],
  'clients overlook a missing fence': [
    "keyType == 'string' and manifestInFence(key) }",
    "redis.call('GET', KEYS[2]) }",
    'an expiry after a raw PEXPIRE',
  ],
  'a write trusts its cached layout': ['', '', 'a flush'],
};

if (process.env.MUTATION === 'a write trusts its cached layout') {
  // eslint-disable-next-line @typescript-eslint/no-require-imports
  require('../../src/collections/checks').TickChecks.prototype.ofShard = () => ({ verdict: 'current' });
}

const mutation = {
  ...MUTATIONS,
  ...LIBRARY_MUTATIONS,
  ...(process.argv[1]!.includes('writer') && LIFE_MUTATIONS),
}[process.env.MUTATION ?? ''];
if (mutation) {
  const { defineScript } = scriptModule;
  Object.assign(scriptModule, {
    defineScript: (use: any, ...parts: string[]) =>
      defineScript(use, ...parts.map((part) => part.replace(mutation[0], mutation[1]))),
  });
}
