import assert from 'node:assert/strict';
import { fillHash, split } from '../support/data';
import { startStandalone } from '../support/deployment';
import { withProxy } from '../support/keyshard-proxy';
import { suite } from '../support/suite';

const BIG = ['--keys', 'big'];

suite("a database in the proxy's URL", (test) => {
  test.standalone('each client starts there, and may select another', async (deployment) => {
    const inTwo = deployment.connect({ db: 2 });
    await fillHash(inTwo, 'big', 50);
    await split(inTwo, 'big', 3);
    await withProxy(`${deployment.url}/2`, BIG, async (proxy) => {
      const lines = ['HLEN big', 'SELECT 0', 'HLEN big', 'HELLO 3', 'HLEN big', 'RESET', 'HLEN big'];
      const lengths = (await proxy.bare().ask(...lines)).filter((reply) => reply[0] === ':');
      assert.deepEqual(lengths, [':50\r\n', ':0\r\n', ':0\r\n', ':50\r\n']);
    });
  });

  test.on(startStandalone, 'a client gets there after its login, or runs nothing', async (deployment) => {
    const inTwo = deployment.connect({ db: 2 });
    await inTwo.set('where', 'two');
    const [user, confined] = [await deployment.addUser('~* +@all'), await deployment.addUser('~* +set')];
    const url = `${deployment.url.replace('//', `//${user}:secret@`)}/2`;
    await withProxy(url, BIG, async (proxy) => {
      const last = async (...lines: string[]) => (await proxy.bare().ask(...lines)).at(-1)!;
      assert.match(await last(`AUTH ${confined} secret`, 'SET where zero'), /^-NOPERM.*select/);
      assert.equal(await deployment.redis.get('where'), null);

      await deployment.configure('requirepass', 'hidden');
      assert.match(await last('GET where'), /^-NOAUTH/);
      assert.match(await last('MULTI', 'AUTH hidden', 'EXEC', 'SET where zero'), /^-NOAUTH/);
      assert.match(await last('PING', 'AUTH wrong', 'AUTH hidden', 'GET where'), /two/);
      assert.match(await last(`HELLO 3 AUTH ${user} secret`, 'RESET', 'AUTH hidden', 'GET where'), /two/);

      await inTwo.call('ACL', 'SETUSER', 'default', 'nopass', '-select');
      assert.match(await last(`AUTH ${user} secret`, 'GET where'), /two/);
    });
  });
});
