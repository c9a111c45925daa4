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

const mutation = MUTATIONS[process.env.MUTATION ?? ''];
if (mutation) {
  const { defineScript } = scriptModule;
  Object.assign(scriptModule, {
    defineScript: (use: any, ...parts: string[]) =>
      defineScript(use, ...parts.map((part) => part.replace(...mutation))),
  });
}
