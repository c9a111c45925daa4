// Installs keyshard as users do, from the packed tarball and from a git URL, and splits a key with each.
import assert from 'node:assert/strict';
import { readdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { scratchFolder } from '../support/children';
import { fillHash } from '../support/data';
import { type Deployment, startStandalone } from '../support/deployment';
import { ROOT } from '../support/paths';
import { checkDocs } from './docs';
import { checkLinks } from './links';
import { run } from './run';

const WITH_IOREDIS = `import { Redis } from 'ioredis';
import { ShardedHash } from 'keyshard';
const redis = new Redis(process.env.REDIS_URL ?? '');
const value: string | null = await new ShardedHash(redis, 'h').hget('f7');
console.log(value);
redis.disconnect();
`;

const WITH_NODE_REDIS = `import { createClient, createCluster, createSentinel } from 'redis';
import { ShardedHash, withSharding } from 'keyshard';
const redis = await withSharding(createClient({ url: process.env.REDIS_URL ?? '' }), { keys: ['h'] }).connect();
const value: string | null = await redis.hGet('h', 'f7');
if (value === (await new ShardedHash(redis, 'h').hget('f7'))) console.log(value);
withSharding(createCluster({ rootNodes: [] }), { keys: ['h'] }).masters;
new ShardedHash(createSentinel({ name: 'main', sentinelRootNodes: [] }), 'h');
await redis.close();
`;

async function installAndSplit({ redis, url }: Deployment, program: string, ...packages: string[]) {
  const project = scratchFolder();
  writeFileSync(join(project, 'package.json'), '{}');
  writeFileSync(join(project, 'app.mts'), program);
  run(project, 'npm', ['install', '--prefer-offline', '@types/node@20', ...packages]);
  await redis.flushall();
  await fillHash(redis, 'h', 2000);

  run(project, join(project, 'node_modules/.bin/keyshard'), ['split', 'h', '--shards', '4', '--yes'], {
    REDIS_URL: url,
  });
  assert.equal(await redis.type('h'), 'string');
  run(project, join(ROOT, 'node_modules/.bin/tsc'), [
    '--strict',
    '--module',
    'node20',
    '--types',
    'node',
    'app.mts',
  ]);
  assert.equal(run(project, process.execPath, ['app.mjs'], { REDIS_URL: url }), 'v7\n');
  return project;
}

async function main() {
  checkLinks();
  const packed = scratchFolder();
  run(ROOT, 'npm', ['pack', '--silent', '--pack-destination', packed]);
  const tarball = join(packed, readdirSync(packed)[0]!);
  console.log(run(ROOT, 'npx', ['publint', '--strict', tarball]), run(ROOT, 'npx', ['attw', tarball]));

  const deployment = await startStandalone();
  const project = await installAndSplit(
    deployment,
    WITH_IOREDIS,
    tarball,
    'ioredis@5.11.1',
    'redis@6',
    'typescript@~6.0.3',
  );
  await deployment.redis.flushall();
  checkDocs(project, deployment.url);
  // With no ioredis of the project's own, the CLI must bring one.
  await installAndSplit(deployment, WITH_NODE_REDIS, `git+${pathToFileURL(ROOT).href}`, 'redis@6');
  await deployment.stop();
  console.log('The tarball and the git URL each install and split a key, and the examples in the docs work.');
}

main().catch((error: unknown) => {
  console.error(error);
  process.exit(1);
});
