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

/** Rules of a move that frees its source, each with the job, the step and the fault that show it. */
export const FREEING_MUTATIONS: Record<string, [rule: string, broken: string, where: object]> = {
  'an abort answers only for touched fields': [
    "answers[i] = answers[i] or wasTouched[i] == 1 and '-'",
    "answers[i] = wasTouched[i] == 1 and (answers[i] or '-')",
    { job: 'abort', step: 'carry back', name: 'two runners' },
  ],
  'a runner frees after a refused copy': [
    " or redis.call('HEXISTS', KEYS[2], 'keeps') == 1",
    '',
    { job: 'split', step: 'copy', name: 'an abort that overtakes the runner' },
  ],
  'an abort is the quick one, though fields have been freed': [
    '',
    '',
    { job: 'abort', step: 'seal', name: 'two runners' },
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

if (process.env.MUTATION === 'a runner frees after a refused copy') {
  // The module must be loaded after its scripts have been made to break.
  process.nextTick(() => {
    // eslint-disable-next-line @typescript-eslint/no-require-imports
    const { prototype } = require('../../src/protocol/move').Move;
    const { copy } = prototype;
    prototype.copy = function (...args: unknown[]) {
      return copy.apply(this, args).catch(() => ({ missing: 0, different: 0 }));
    };
    // On a busy machine the runner's timed checks would see the abort first, and so hide the broken rule.
    // eslint-disable-next-line @typescript-eslint/no-require-imports
    const pass = require('../../src/move/runner/freeing-pass').FreeingPass.prototype;
    const { run } = pass;
    pass.run = function (...args: unknown[]) {
      this.pacing = { ...this.pacing, checkpoint: () => Promise.resolve() };
      return run.apply(this, args);
    };
  });
}

if (process.env.MUTATION === 'an abort is the quick one, though fields have been freed') {
  // eslint-disable-next-line @typescript-eslint/no-require-imports
  const transitions = require('../../src/protocol/transitions');
  const { beginRevert } = transitions;
  transitions.beginRevert = (layout: object, manifest: object) =>
    beginRevert(layout, { ...manifest, frees: undefined });
}

const mutation = {
  ...MUTATIONS,
  ...LIBRARY_MUTATIONS,
  ...FREEING_MUTATIONS,
  ...(process.argv[1]!.includes('writer') && LIFE_MUTATIONS),
}[process.env.MUTATION ?? ''];
if (mutation) {
  const { defineScript } = scriptModule;
  Object.assign(scriptModule, {
    defineScript: (use: any, ...parts: string[]) =>
      defineScript(use, ...parts.map((part) => part.replace(mutation[0], mutation[1]))),
  });
}
